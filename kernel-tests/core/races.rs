//! Concurrently replacing a path component with a symlink never redirects the guard.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::support::{SECRET, Scratch, create_guard, get_identity, list_directory, scale_for_vm};

/// Runs `work` while another thread repeatedly exchanges each pair of paths in `pairs`.
fn run_while_swapping(scratch: &Scratch, pairs: &[(&str, &str)], work: impl FnOnce()) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (first, second) in pairs.iter().cycle().take_while(|_| !stopped.load(Relaxed)) {
                renameat_with(
                    CWD,
                    scratch.path(first),
                    CWD,
                    scratch.path(second),
                    RenameFlags::EXCHANGE,
                )
                .unwrap();
            }
        });
        let _stop = StopOnDrop(&stopped);
        work();
    });
}

/// Calls `attempt` at least `min_count` times, and until it has returned both `true` and `false`.
fn repeat_until_both_outcomes(min_count: usize, mut attempt: impl FnMut(usize) -> bool) {
    let (started, mut seen) = (Instant::now(), [false; 2]);
    for index in 0.. {
        if index >= min_count && seen == [true; 2] {
            return;
        }
        seen[usize::from(attempt(index))] = true;
        assert!(started.elapsed() < Duration::from_mins(2), "only {seen:?} in {index} attempts");
    }
}

/// Uses `guard` while `ws/dir` and `ws/file` alternate with symlinks into `target_directory`, which
/// contains `secret`. Asserts that nothing there is read or modified.
fn run_symlink_race(
    scratch: &Scratch,
    target_directory: &str,
    guard: &pinfold::Guard,
    min_count: usize,
) {
    scratch
        .write_file("ws/dir/secret", "")
        .write_file("ws/file", "")
        .write_file(Path::new(target_directory).join("secret"), SECRET);
    scratch
        .create_symlink("ws/dir-link", scratch.path(target_directory))
        .create_symlink("ws/file-link", scratch.path(target_directory).join("secret"));
    let get_versions = || {
        let get_version = |path| {
            rustix::fs::stat(path).map(|stat| (stat.st_ino, stat.st_ctime, stat.st_ctime_nsec))
        };
        [scratch.path(target_directory), scratch.path(target_directory).join("secret")]
            .map(get_version)
    };
    let before = get_versions();
    run_while_swapping(scratch, &[("ws/dir", "ws/dir-link"), ("ws/file", "ws/file-link")], || {
        // Control: checking a path and then opening it does leak the secret.
        repeat_until_both_outcomes(0, |_| {
            let path = scratch.path("ws/dir/secret");
            path.canonicalize().is_ok_and(|resolved| resolved == path)
                && scratch.read(path) == SECRET
        });
        let read = |path| guard.read_to_string(path).map(|text| assert_ne!(text, SECRET));
        let mut in_place = pinfold::OpenOptions::new();
        in_place.write(true).truncate(true);
        repeat_until_both_outcomes(min_count, |index| {
            let outcome = match index % 10 {
                0 => read("dir/secret"),
                1 => read("file"),
                2 => read("dir/../dir/./secret"),
                3 => guard.write("dir/secret", "mine"),
                4 => guard.write("file", "mine"),
                5 => guard.open_with("file", &in_place).map(drop),
                6 => guard.write_atomic("dir/secret", "mine"),
                7 => guard.write("dir/new", "mine"),
                8 => guard.rename("dir/new", "dir/secret"),
                _ => {
                    guard.hard_link("dir/secret", "taken").and_then(|()| guard.remove_file("taken"))
                }
            };
            outcome.is_err_and(|error| error.denial().is_some())
        });
    });
    assert_eq!(get_versions(), before);
    assert_eq!(scratch.read(Path::new(target_directory).join("secret")), SECRET);
    assert_eq!(list_directory(scratch.path(target_directory)), ["secret"]);
}

#[test]
fn swapping_in_a_symlink_never_reaches_an_ungranted_file() {
    let scratch = Scratch::new_in("/dev/shm");
    run_symlink_race(
        &scratch,
        "outside",
        &create_guard(scratch.policy().write(".")),
        scale_for_vm(100_000),
    );
}

#[test]
fn swapping_in_a_symlink_never_reaches_a_denied_file() {
    let scratch = Scratch::new_in("/dev/shm");
    run_symlink_race(
        &scratch,
        "ws/private",
        &create_guard(scratch.policy().write(".").deny("private")),
        scale_for_vm(10_000),
    );
}

#[test]
fn swapping_in_a_hard_link_never_reads_or_truncates_a_denied_file() {
    let scratch = Scratch::new_in("/dev/shm");
    scratch.write_file("ws/key", SECRET).write_file("ws/file", "");
    fs::hard_link(scratch.path("ws/key"), scratch.path("ws/twin")).unwrap();
    let guard = create_guard(scratch.policy().write(".").deny("key"));
    run_while_swapping(&scratch, &[("ws/file", "ws/twin")], || {
        repeat_until_both_outcomes(scale_for_vm(5000), |_| {
            assert_ne!(guard.read_to_string("./file").unwrap_or_default(), SECRET);
            guard.create("file").is_ok()
        });
    });
    assert_eq!(scratch.read("ws/key"), SECRET);
}

#[test]
fn dotdot_does_not_escape_through_a_directory_that_is_being_moved() {
    let scratch = Scratch::new_in("/dev/shm");
    scratch.create_dir("ws/dir").create_dir("outside/dir").write_file("ws/secret", "");
    let (guard, workspace_identity) =
        (create_guard(scratch.policy().read(".")), get_identity(&scratch.workspace));
    run_while_swapping(&scratch, &[("ws/dir", "outside/dir")], || {
        // Control: for the kernel, `..` of an open directory is its current parent.
        repeat_until_both_outcomes(0, |_| {
            let directory = fs::File::open(scratch.path("ws/dir")).unwrap();
            std::thread::yield_now();
            rustix::fs::statat(directory, "..", rustix::fs::AtFlags::empty()).unwrap().st_ino
                != workspace_identity.ino
        });
        for _ in 0..scale_for_vm(5000) {
            assert_eq!(guard.read_to_string("dir/../secret").unwrap(), "");
            assert_eq!(
                rustix::fs::fstat(guard.open("dir/..").unwrap()).unwrap().st_ino,
                workspace_identity.ino
            );
        }
    });
}
