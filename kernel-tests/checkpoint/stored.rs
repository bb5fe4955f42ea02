//! A checkpoint in version 1 of the format, which every later release must go on reading.

use std::fs;
use std::os::unix::fs::MetadataExt;

use pinfold::checkpoint::{RollbackOptions, RollbackOutcome, Store};

use crate::support::Scratch;

macro_rules! read_fixture {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../fixtures/stored/checkpoint-v1/", $name)))
    };
}

/// The run overwrote `edited`, removed `directory/deleted` and `symlink`, and created `created`.
/// A partial rollback then restored `symlink`.
const FILES: [(&str, &[u8]); 5] = [
    read_fixture!("status"),
    read_fixture!("log"),
    read_fixture!("data"),
    read_fixture!("objects/2.link"),
    ("lock", b""),
];
/// As long as the root of a `Scratch`.
const RECORDED_ROOT: &[u8] = b"/var/tmp/pinfold-test-stored";
const MAGIC: &[u8] = b"pinfold-checkpoint 1\n";
const ID: &str = "0123456789ab";

/// Replaces `RECORDED_ROOT` in each frame, as the manual describes frames.
fn relocate_log(log: &[u8], root: &[u8]) -> Vec<u8> {
    let (mut relocated, mut rest) = (MAGIC.to_vec(), log.strip_prefix(MAGIC).unwrap());
    while let Some((length, _)) = rest.split_first_chunk() {
        let mut body = rest[8..][..u32::from_le_bytes(*length) as usize].to_vec();
        assert_eq!(rest[4..8], crc32fast::hash(&body).to_le_bytes());
        if let Some(start) =
            body.windows(RECORDED_ROOT.len()).position(|window| window == RECORDED_ROOT)
        {
            body[start..][..RECORDED_ROOT.len()].copy_from_slice(root);
        }
        relocated.extend([&length[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat());
        rest = &rest[8 + body.len()..];
    }
    relocated
}

fn install_fixture(scratch: &Scratch) -> Store {
    for (name, bytes) in FILES {
        let root = scratch.root.as_os_str().as_encoded_bytes();
        scratch.write_file(
            format!("store/{ID}/{name}"),
            if name == "log" { relocate_log(bytes, root) } else { bytes.into() },
        );
    }
    Store::new(scratch.path("store"))
}

#[test]
fn a_stored_checkpoint_lists_shows_and_rolls_back() {
    let scratch = Scratch::new();
    let checkpoint = install_fixture(&scratch).latest(&scratch.workspace).unwrap().unwrap();
    assert_eq!(checkpoint.id(), ID);
    let diff = checkpoint.diff().unwrap();
    let describe = |change: &pinfold::checkpoint::Change| {
        format!(
            "{} {}",
            change.kind,
            change.path.strip_prefix(&scratch.workspace).unwrap().display()
        )
    };
    assert_eq!(
        diff.changes().iter().map(describe).collect::<Vec<_>>(),
        [
            "create created",
            "delete directory",
            "delete directory/deleted",
            "modify edited",
            "delete symlink"
        ]
    );
    assert_eq!(
        diff.changes()[3].before.as_ref().unwrap().xattrs,
        [("user.note".into(), b"kept".to_vec())]
    );

    scratch.write_file("ws/created", "").write_file("ws/edited", "");
    let outcome = checkpoint.rollback(&RollbackOptions::new().force(true)).unwrap();
    assert!(matches!(outcome, RollbackOutcome::Restored(_)), "{outcome:?}");
    assert_eq!(
        ["ws/edited", "ws/directory/deleted"].map(|path| scratch.read(path)),
        ["first\n", "second\n"]
    );
    assert!(
        ["ws/created", "ws/symlink"]
            .iter()
            .all(|path| scratch.path(path).symlink_metadata().is_err())
    );
    let edited = fs::metadata(scratch.path("ws/edited")).unwrap();
    assert_eq!((edited.mode() & 0o7777, edited.mtime()), (0o640, 1_000_000_000));
}

#[test]
fn a_later_version_is_refused_and_never_pruned() {
    let scratch = Scratch::new();
    let store = install_fixture(&scratch).retention(std::time::Duration::ZERO);
    scratch.write_file(format!("store/{ID}/status"), "pinfold-checkpoint 2\n");
    assert!(store.get(ID).unwrap_err().to_string().contains("its format version is not 1"));
    assert_eq!(store.prune().unwrap(), 0);
}
