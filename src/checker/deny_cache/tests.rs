//! Compares a cache whose denies are watched with one that resolves them anew.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::*;

fn resolve_all(cache: &DenyCache, denies: &[Deny]) -> Vec<Option<ResolvedDeny>> {
    cache.refresh(denies, true, || Ok(Arc::default())).unwrap().0.resolutions.clone()
}

/// Returns the number of denies that remain unwatched.
fn start_watching(cache: &DenyCache, denies: &[Deny]) -> usize {
    let mut state = cache.lock_current(denies);
    state.watch_denies(denies);
    state.unwatched.len()
}

fn create_denies(root: &Path, paths: &[&str]) -> Vec<Deny> {
    paths.iter().map(|path| Deny::new(false, root.join(path), None)).collect()
}

fn create_root() -> (tempfile::TempDir, PathBuf) {
    let temp_dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = temp_dir.path().canonicalize().unwrap();
    (temp_dir, root)
}

#[test]
fn watched_denies_follow_random_changes() {
    const NAMES: [&str; 3] = ["a", "b", "c"];
    let (mut watched_count, mut change_count) = (0, 0);
    for seed in 0..12 {
        let (_temp_dir, root) = create_root();
        let denies = create_denies(&root, &["a", "a/b", "b/c/a", "c/../b/a", "c/a/../b"]);
        let (cache, mut rng) = (DenyCache::new(&denies), fastrand::Rng::with_seed(seed));
        let mut previous = resolve_all(&cache, &denies);
        for step in 0..250 {
            watched_count += denies.len() - start_watching(&cache, &denies);
            let [from, to] = [(); 2].map(|()| -> PathBuf {
                (0..rng.usize(1..=3)).map(|_| NAMES[rng.usize(..NAMES.len())]).collect()
            });
            // Many of these fail, which changes nothing.
            let _ = match rng.u8(..8) {
                0 | 1 => fs::create_dir_all(root.join(to)),
                2 => fs::write(root.join(to), ""),
                3 => symlink(from, root.join(to)),
                4 => symlink(root.join(from), root.join(to)),
                5 => fs::rename(root.join(from), root.join(to)),
                6 => fs::remove_file(root.join(to)),
                _ => fs::remove_dir_all(root.join(to)),
            };
            let expected = resolve_all(&DenyCache::new(&denies), &denies);
            assert_eq!(resolve_all(&cache, &denies), expected, "seed {seed}, step {step}");
            for (id, deny) in denies.iter().enumerate() {
                let candidates = match rustix::fs::stat(&deny.prefix) {
                    Err(_) => continue,
                    Ok(_) if deny.prefix.is_dir() => cache.list_directory_candidates(&denies),
                    Ok(stat) => cache.list_inode_candidates(
                        &denies,
                        Identity { dev: stat.st_dev, ino: stat.st_ino },
                    ),
                };
                assert!(candidates.contains(&id), "seed {seed}, step {step}, deny {id}");
            }
            change_count += usize::from(std::mem::replace(&mut previous, expected) != previous);
        }
    }
    assert!(watched_count > 5000 && change_count > 100, "{watched_count}, {change_count}");
}

#[test]
fn a_change_unwatches_only_the_denies_that_traverse_it() {
    let (_temp_dir, root) = create_root();
    let denies = create_denies(&root, &["a/x", "a/y", "b"]);
    let cache = DenyCache::new(&denies);
    assert_eq!(start_watching(&cache, &denies), 0);
    fs::write(root.join("unrelated"), "").unwrap();
    assert!(cache.lock_current(&denies).unwatched.is_empty());
    fs::create_dir(root.join("a")).unwrap();
    assert_eq!(*cache.lock_current(&denies).unwatched, [0, 1].into());
}

#[test]
fn a_change_after_the_event_queue_overflows_is_detected() {
    let (_temp_dir, root) = create_root();
    let denies = create_denies(&root, &["secret"]);
    let cache = DenyCache::new(&denies);
    assert_eq!(start_watching(&cache, &denies), 0);
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    for _ in 0..=limit.trim().parse::<usize>().unwrap() / 2 {
        fs::create_dir(root.join("other")).unwrap();
        fs::remove_dir(root.join("other")).unwrap();
    }
    symlink("target", root.join("secret")).unwrap();
    assert_eq!(resolve_all(&cache, &denies)[0].as_ref().unwrap().real_path, root.join("target"));
}

#[test]
fn a_deny_on_a_filesystem_without_events_stays_unwatched() {
    let denies = create_denies("/proc".as_ref(), &["1/absent"]);
    assert_eq!(start_watching(&DenyCache::new(&denies), &denies), 1);
}
