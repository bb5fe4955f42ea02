//! The guard's operations, and the access that each needs.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use pinfold::{Access, Error, OpenOptions};
use rustix::io::Errno;

use crate::support::{
    SECRET, Scratch, assert_contains, assert_errno, assert_not_granted, chmod, create_guard,
    is_root, is_subprocess, list_directory, rerun_in_subprocess,
};

#[test]
fn every_mutation_needs_a_write_grant() {
    type Mutation = fn(&pinfold::Guard) -> pinfold::Result<()>;
    let mutations: [Mutation; 12] = [
        |guard| guard.write("f", "new"),
        |guard| guard.write("new", "new"),
        |guard| guard.open_with("f", OpenOptions::new().append(true)).map(drop),
        |guard| guard.write_atomic("f", "new"),
        |guard| guard.create_dir("a"),
        |guard| guard.create_dir_all("b/c"),
        |guard| guard.symlink("f", "soft"),
        |guard| guard.hard_link("f", "hard"),
        |guard| guard.rename("f", "g"),
        |guard| guard.remove_file("g"),
        |guard| guard.remove_dir("empty"),
        |guard| guard.remove_dir_all("full"),
    ];
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "old").create_dir("ws/empty").write_file("ws/full/f", "");
    let (reader, writer) =
        (create_guard(scratch.policy().read(".")), create_guard(scratch.policy().write(".")));
    mutations.iter().for_each(|mutation| assert_not_granted(mutation(&reader)));
    assert_eq!(list_directory(&scratch.workspace), ["empty", "f", "full"]);
    assert_eq!(reader.read("f").unwrap(), b"old");

    mutations.iter().for_each(|mutation| mutation(&writer).unwrap());
    assert_eq!(list_directory(&scratch.workspace), ["a", "b", "hard", "new", "soft"]);
    assert_eq!(scratch.read("ws/hard"), "new");
}

#[test]
fn a_rename_or_a_hard_link_needs_write_access_at_both_ends() {
    let scratch = Scratch::new();
    scratch.write_file("ws/ro/f", "").write_file("ws/rw/f", "");
    let guard = create_guard(scratch.policy().read("ro").write("rw"));
    for (from, to) in [("ro/f", "rw/g"), ("rw/f", "ro/g")] {
        assert_not_granted(guard.rename(from, to));
        assert_not_granted(guard.hard_link(from, to));
    }
    guard.hard_link("rw/f", "rw/g").unwrap();
}

#[test]
fn exec_and_write_imply_read_and_an_exec_list_restricts_execution() {
    let scratch = Scratch::new();
    scratch.write_file("ws/r", "").write_file("ws/w", "").write_file("ws/x", "");
    let policy = scratch.policy().read("r").write("w");
    let (without_exec_list, with_exec_list) =
        (create_guard(policy.clone()), create_guard(policy.exec("x")));
    for name in ["r", "w", "/usr/bin/env"] {
        without_exec_list.locate(Access::Exec, name).unwrap();
        assert_not_granted(with_exec_list.locate(Access::Exec, name));
        with_exec_list.open(name).unwrap();
    }
    with_exec_list.open("x").unwrap();
    with_exec_list.locate(Access::Exec, "x").unwrap();
    assert_not_granted(with_exec_list.create("x"));
}

#[test]
fn no_other_grant_implies_a_socket_or_a_device() {
    let scratch = Scratch::new();
    let _listener = UnixListener::bind(scratch.path("ws/socket")).unwrap();
    let without_baseline = scratch.policy().system(false);
    let root_guard = create_guard(without_baseline.clone().write("/"));
    assert_not_granted(root_guard.locate(Access::Connect, "socket"));
    assert_eq!(root_guard.open("/dev/zero").unwrap_err().denial().unwrap().access, Access::Device);

    let explicit_guard = create_guard(without_baseline.connect("socket").device("/dev/zero"));
    explicit_guard.locate(Access::Connect, "socket").unwrap();
    explicit_guard.open("/dev/zero").unwrap();
    assert_not_granted(explicit_guard.remove_file("socket"));
    assert_not_granted(explicit_guard.open("/dev/full"));
}

#[test]
fn a_denial_names_its_rule_and_converts_to_an_io_error() {
    let scratch = Scratch::new();
    let guard = create_guard(scratch.policy().write(".").deny_write("lock"));
    let error = io::Error::from(guard.create("lock").unwrap_err());
    assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(
        error.to_string(),
        format!("no write access to {0}/lock: deny-write {0}/lock", scratch.workspace.display())
    );
    assert!(error.downcast::<Error>().unwrap().denial().is_some());

    assert_contains(guard.open("absent").unwrap_err(), "cannot open absent: No such file");
    assert_eq!(
        io::Error::from(guard.open("absent").unwrap_err())
            .downcast::<Error>()
            .unwrap()
            .raw_os_error(),
        Some(libc::ENOENT)
    );
}

#[test]
fn an_allowed_access_names_the_nearest_grant() {
    let scratch = Scratch::new();
    let guard = create_guard(scratch.policy().read(".").write("out"));
    let get_rule = |name| guard.check(Access::Read, name).unwrap().rule;
    assert_eq!(get_rule("out/f"), format!("write {}/out", scratch.workspace.display()));
    assert_eq!(get_rule("f"), format!("read {}", scratch.workspace.display()));
    assert_eq!(get_rule("/usr/bin/env"), "read /usr (the baseline)");
}

#[test]
fn read_dir_and_symlink_metadata_do_not_follow_symlinks() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/file", "")
        .create_dir("ws/dir")
        .create_symlink("ws/~", "../outside/secret");
    let guard = create_guard(scratch.policy().read("."));
    let mut entries: Vec<_> = guard.read_dir(".").unwrap().map(Result::unwrap).collect();
    entries.sort_by_key(|entry| entry.file_name().to_owned());
    let kinds: Vec<_> =
        entries.iter().map(|entry| (entry.is_dir(), entry.is_file(), entry.is_symlink())).collect();
    assert_eq!(kinds, [(true, false, false), (false, true, false), (false, false, true)]);
    assert!(guard.symlink_metadata(entries[2].path()).unwrap().is_symlink());
    assert_eq!(guard.read_link("./~").unwrap().as_os_str(), "../outside/secret");
    assert_errno(guard.read_link("file"), Errno::INVAL);
    assert!(guard.exists("file").unwrap() && !guard.exists("absent").unwrap());
}

#[test]
fn a_staged_write_is_visible_only_after_commit_and_leaves_no_temporary_file() {
    let scratch = Scratch::new();
    scratch.write_file("ws/conf", "old").create_symlink("ws/link", "conf");
    let guard = create_guard(scratch.policy().write("conf"));
    let stage_write = || {
        let mut staged = guard.stage("link").unwrap();
        staged.write_all(b"new").unwrap();
        staged
    };
    drop(stage_write());
    let staged = stage_write();
    assert_eq!(scratch.read("ws/conf"), "old");
    staged.commit().unwrap();
    assert_eq!(scratch.read("ws/conf"), "new");
    assert_eq!(list_directory(&scratch.workspace), ["conf", "link"]);
    assert!(scratch.path("ws/link").is_symlink());
}

#[test]
fn a_staged_write_keeps_the_files_mode_and_owner() {
    let scratch = Scratch::new();
    let path = scratch.write_file("ws/f", "old").path("ws/f");
    chmod(&path, 0o767);
    if is_root() {
        std::os::unix::fs::chown(&path, Some(4242), Some(4243)).unwrap();
    }
    let old = fs::metadata(&path).unwrap();
    create_guard(scratch.policy().write(".")).write_atomic("f", "new").unwrap();
    let new = fs::metadata(&path).unwrap();
    assert_ne!(new.ino(), old.ino());
    assert_eq!((new.mode(), new.uid(), new.gid()), (old.mode(), old.uid(), old.gid()));
}

#[test]
fn a_fifo_opens_nonblocking_and_is_never_replaced_by_a_staged_write() {
    let scratch = Scratch::new();
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.path("ws/fifo"), 0o600.into()).unwrap();
    let guard = create_guard(scratch.policy().write("."));
    guard.open_with("fifo", OpenOptions::new().read(true).nonblocking(true)).unwrap();
    assert_errno(guard.stage("fifo"), Errno::INVAL);
}

#[test]
fn create_dir_all_needs_a_grant_for_each_new_directory() {
    let scratch = Scratch::new();
    scratch.write_file("ws/file", "");
    let nested_guard = create_guard(scratch.policy().write("a/b"));
    assert_not_granted(nested_guard.create_dir_all("a/b/c"));
    assert_eq!(list_directory(&scratch.workspace), ["file"]);

    let guard = create_guard(scratch.policy().write("."));
    guard.create_dir_all("a/b/../c/.").unwrap();
    guard.create_dir_all("a/c").unwrap();
    assert_eq!(list_directory(scratch.path("ws/a")), ["b", "c"]);
    assert_errno(guard.create_dir_all("file"), Errno::EXIST);
    assert_errno(guard.create_dir_all("file/x"), Errno::NOTDIR);
}

#[test]
fn remove_dir_all_does_not_follow_symlinks() {
    let scratch = Scratch::new();
    scratch
        .create_symlink("ws/tree/a/out", scratch.path("outside"))
        .create_symlink("ws/top", "../outside")
        .write_file("ws/tree/a/b/f", "");
    let guard = create_guard(scratch.policy().write(".").write("../outside"));
    assert_errno(guard.remove_dir_all("tree/a/.."), Errno::INVAL);
    guard.remove_dir_all("tree").unwrap();
    guard.remove_dir_all("top").unwrap();
    assert!(list_directory(&scratch.workspace).is_empty());
    assert_eq!(scratch.read("outside/secret"), SECRET);
}

#[test]
fn remove_dir_all_uses_one_descriptor_per_level() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    if !is_subprocess() {
        return rerun_in_subprocess(|command| command).assert_passes();
    }
    let scratch = Scratch::new();
    scratch.create_dir(format!("ws/{}", "d/".repeat(100)));
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    create_guard(scratch.policy().write(".")).remove_dir_all("d").unwrap();
    assert!(list_directory(&scratch.workspace).is_empty());
}
