//! Ordering and deduplication of a jail's mounts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::mount::{BindMode, HIDDEN_MOUNTS_DIR, Mount, MountKind, is_beneath};
use crate::path::{ancestors_from_root, join_nonempty, path_bytes, path_from_bytes};

/// Sorts `entries` from the root down, drops those that an enclosing mount makes redundant, and
/// adds the ancestor directories of the rest.
pub(super) fn order_mounts(mut entries: Vec<(PathBuf, MountKind)>) -> Vec<Mount> {
    // With `/` as the lowest byte, a directory sorts immediately before its descendants.
    entries.sort_by(|(left, left_kind), (right, right_kind)| {
        let (left, right) = (path_bytes(left), path_bytes(right));
        let common_length = left.iter().zip(right).take_while(|(a, b)| a == b).count();
        let key = |path: &[u8]| path.get(common_length).map(|&byte| (byte != b'/', byte));
        key(left)
            .cmp(&key(right))
            .then_with(|| left_kind.precedence().cmp(&right_kind.precedence()))
    });
    entries.dedup_by(|later, first| path_bytes(&later.0) == path_bytes(&first.0));

    let mut mounts: Vec<Mount> = Vec::with_capacity(entries.len());
    let (mut enclosing, mut steps) = (Vec::<usize>::new(), Vec::new());
    for (target, kind) in entries {
        while enclosing.pop_if(|outer| !is_beneath(&target, &mounts[*outer].target)).is_some() {}
        let outer = enclosing.last().map(|&index| &mounts[index]);
        if outer.is_some_and(|outer| !is_needed(&kind, &outer.kind)) {
            continue;
        }
        let on_host = outer.is_some_and(|outer| matches!(outer.kind, MountKind::Bind { .. }));
        let is_in_writable_tmpfs =
            outer.is_some_and(|outer| outer.kind == MountKind::WritableTmpfs);
        let outer_length =
            outer.filter(|_| !on_host).map_or(usize::MAX, |outer| path_bytes(&outer.target).len());
        let ancestors = ancestors_from_root(path_bytes(&target))
            .filter(|dir| dir.len() > outer_length && dir.len() < path_bytes(&target).len());
        steps.extend(ancestors.map(|dir| (path_from_bytes(dir).to_owned(), MountKind::Dir)));
        steps.push((target, kind));
        // A plain directory in the jail's `/tmp` would accept a write that is meant for the host,
        // and the data would be lost.
        if let Some((_, first @ MountKind::Dir)) =
            steps.first_mut().filter(|_| is_in_writable_tmpfs)
        {
            *first = MountKind::SkeletonTmpfs;
        }
        for (target, kind) in steps.drain(..) {
            enclosing.push(mounts.len());
            mounts.push(Mount { target, kind, on_host, is_listable: false });
        }
    }
    mounts
}

/// Sets `is_listable` on the skeleton's ancestors of a mounted grant or of one of `output_paths`.
/// Any other directory, such as an ungranted working directory, would wrongly appear empty.
pub(super) fn mark_listable_directories(mounts: &mut [Mount], output_paths: &[&Path]) {
    // In the order of `order_mounts`, a directory's descendants immediately follow it.
    let mut next_grant: Option<&Path> = None;
    for Mount { target, kind, is_listable, .. } in mounts.iter_mut().rev() {
        match kind {
            MountKind::Bind { .. } | MountKind::Copy { .. } => next_grant = Some(target),
            MountKind::Dir | MountKind::SkeletonTmpfs => {
                let mut grants = next_grant.iter().chain(output_paths);
                *is_listable = grants.any(|path| is_beneath(path, target));
            }
            _ => {}
        }
    }
}

fn is_needed(inner: &MountKind, outer: &MountKind) -> bool {
    use BindMode::*;
    match (inner, outer) {
        (
            _,
            MountKind::Mask { .. }
            | MountKind::Proc { .. }
            | MountKind::Devpts
            | MountKind::Symlink(_),
        ) => false,
        (MountKind::Bind { mode, .. }, MountKind::Bind { mode: outer_mode, .. }) => match mode {
            Protected => *outer_mode == Writable,
            Device => *outer_mode != Device,
            Writable => *outer_mode != Writable && *outer_mode != Protected,
            ReadOnly => false,
        },
        (
            MountKind::Symlink(_) | MountKind::Dir | MountKind::Copy { .. },
            MountKind::Bind { .. },
        ) => false,
        (MountKind::Mask { .. } | MountKind::Bind { mode: Protected, .. }, _) => {
            matches!(outer, MountKind::Bind { .. })
        }
        _ => true,
    }
}

/// Without a broker, renaming an ancestor would move a masked file to a path that the next run does
/// not mask. Mounting on the ancestors at their visible paths would make each rename across them
/// fail with `EXDEV`, so the barriers are mounted in a hidden bind mount of their grant.
pub(super) fn plan_rename_barriers(mounts: &[Mount]) -> Vec<Mount> {
    let mut enclosing_grants: Vec<(&Path, usize)> = Vec::new();
    let mut ancestors = BTreeSet::new();
    for mount in mounts {
        while enclosing_grants.pop_if(|(root, _)| !is_beneath(&mount.target, root)).is_some() {}
        match (&mount.kind, enclosing_grants.last()) {
            (&MountKind::Bind { pin, mode: BindMode::Writable }, _) => {
                enclosing_grants.push((&mount.target, pin))
            }
            (
                MountKind::Mask { .. } | MountKind::Bind { mode: BindMode::Protected, .. },
                Some(&(root, pin)),
            ) => {
                let inner =
                    mount.target.ancestors().skip(1).filter_map(|dir| dir.strip_prefix(root).ok());
                ancestors.extend(inner.filter(|dir| *dir != Path::new("")).map(|dir| (pin, dir)));
            }
            _ => {}
        }
    }
    if ancestors.is_empty() {
        return Vec::new();
    }
    let create_mount =
        |target: PathBuf, kind, on_host| Mount { target, kind, on_host, is_listable: false };
    let mut steps = vec![create_mount(HIDDEN_MOUNTS_DIR.into(), MountKind::Dir, false)];
    let mut copied_pin = None;
    // Deepest first, since each barrier hides its descendants.
    for (pin, dir) in ancestors.into_iter().rev() {
        let copy = Path::new(HIDDEN_MOUNTS_DIR).join(pin.to_string());
        if copied_pin.replace(pin) != Some(pin) {
            steps.push(create_mount(
                copy.clone(),
                MountKind::Bind { pin, mode: BindMode::ReadOnly },
                false,
            ));
        }
        steps.push(create_mount(join_nonempty(&copy, dir), MountKind::RenameBarrier, true));
    }
    steps.push(create_mount(
        HIDDEN_MOUNTS_DIR.into(),
        MountKind::Mask { is_dir: true, optional: false },
        true,
    ));
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_ordered_mounts(entries: &[(&str, MountKind)]) -> Vec<(String, MountKind)> {
        let base = [("/", MountKind::SkeletonTmpfs), ("/tmp", MountKind::WritableTmpfs)];
        let all = base.iter().chain(entries).map(|(target, kind)| (target.into(), kind.clone()));
        let mounts = order_mounts(all.collect())
            .into_iter()
            .map(|mount| (mount.target.display().to_string(), mount.kind));
        mounts.filter(|(target, _)| target != "/" && target != "/tmp").collect()
    }

    fn create_bind(mode: BindMode) -> MountKind {
        MountKind::Bind { pin: 0, mode }
    }

    #[test]
    fn a_grant_is_merged_into_one_that_covers_it() {
        let (read, write) = (create_bind(BindMode::ReadOnly), create_bind(BindMode::Writable));
        let entries = [
            ("/a/b/c", read.clone()),
            ("/a-z", read.clone()),
            ("/a/b", write.clone()),
            ("/a", read.clone()),
        ];
        assert_eq!(
            list_ordered_mounts(&entries),
            [("/a".into(), read.clone()), ("/a/b".into(), write), ("/a-z".into(), read)]
        );
    }

    #[test]
    fn ancestors_of_a_grant_under_tmp_get_a_read_only_tmpfs() {
        let read = create_bind(BindMode::ReadOnly);
        assert_eq!(
            list_ordered_mounts(&[("/tmp/x/ws/src", read.clone())]),
            [
                ("/tmp/x".into(), MountKind::SkeletonTmpfs),
                ("/tmp/x/ws".into(), MountKind::Dir),
                ("/tmp/x/ws/src".into(), read)
            ]
        );
    }

    #[test]
    fn a_mask_outside_every_grant_is_dropped() {
        assert_eq!(
            list_ordered_mounts(&[(
                "/home/key",
                MountKind::Mask { is_dir: false, optional: true }
            )]),
            []
        );
    }
}
