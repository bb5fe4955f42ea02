//! Path resolution in the guard: it checks the object that a path resolves to, not the path's text.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use pinfold::{Access, OpenOptions};
use rustix::io::Errno;

use crate::support::{
    SECRET, ScopedMount, Scratch, assert_contains, assert_errno, assert_not_granted, chmod,
    create_guard, drop_effective_capabilities, expect_policy_error, get_identity, is_in_vm,
    is_root, list_directory, run_in_mount_namespace,
};

#[test]
fn paths_are_expanded_anchored_resolved_and_then_matched() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/f", "ws")
        .write_file("home/notes/n", "home")
        .create_symlink("ws/notes", "../home/notes");
    let guard = create_guard(scratch.policy().read(".").read("~/notes"));
    for path in ["~/notes/n", "${home}//notes/./n", "../home/notes/n", "${cwd}/notes/n"] {
        assert_eq!(guard.read_to_string(path).unwrap(), "home", "{path}");
        assert_eq!(guard.check(Access::Read, path).unwrap().path, scratch.path("home/notes/n"));
    }
    assert_eq!(guard.read_to_string("f").unwrap(), "ws");
    assert_contains(expect_policy_error(guard.open("${hom}/notes/n")), "${home}");
}

#[test]
fn symlinks_and_dotdot_cannot_escape_a_grant() {
    let scratch = Scratch::new();
    scratch
        .create_symlink("ws/file", "../outside/secret")
        .create_symlink("ws/dir", scratch.path("outside"));
    let guard = create_guard(scratch.policy().write("."));
    for path in ["file", "dir/secret", "../outside/secret", "dir/../outside/secret"] {
        assert_eq!(scratch.read(scratch.workspace.join(path)), SECRET);
        assert_eq!(
            guard.open(path).unwrap_err().denial().unwrap().path,
            scratch.path("outside/secret")
        );
        assert_not_granted(guard.create(path));
        assert_not_granted(guard.metadata(path));
        assert_not_granted(guard.exists(path));
        assert_not_granted(guard.write_atomic(path, "x"));
    }
    assert_not_granted(guard.read_dir("dir"));
    assert_not_granted(guard.remove_file("dir/secret"));
    assert_not_granted(guard.remove_dir_all("dir/../outside"));
    assert_not_granted(guard.create_dir_all("dir/a/b"));
    assert_eq!(list_directory(scratch.path("outside")), ["secret"]);
    assert_eq!(scratch.read("outside/secret"), SECRET);
}

#[test]
fn an_ungranted_path_is_refused_whether_or_not_it_exists() {
    let scratch = Scratch::new();
    let guard = create_guard(scratch.policy().read("."));
    for path in ["secret", "absent", "secret/x", "absent/x"] {
        assert_not_granted(guard.open(scratch.path("outside").join(path)));
    }
    assert_errno(guard.open("absent"), Errno::NOENT);
}

#[test]
fn a_grant_does_not_cover_a_sibling_with_the_same_prefix() {
    let scratch = Scratch::new();
    scratch.write_file("ws/tmp/f", "").write_file("ws/tmpx/f", "");
    let guard = create_guard(scratch.policy().read("tmp"));
    guard.open("tmp/f").unwrap();
    assert_not_granted(guard.open("tmpx/f"));
}

#[test]
fn a_write_through_a_dangling_symlink_is_judged_at_its_target() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/out", "../outside/new").create_symlink("outside/in", "../ws/new");
    let guard = create_guard(scratch.policy().write("."));
    assert_eq!(
        guard.create("out").unwrap_err().denial().unwrap().path,
        scratch.path("outside/new")
    );
    assert!(!scratch.path("outside/new").exists());
    assert_errno(
        guard.open_with("out", OpenOptions::new().write(true).create_new(true)),
        Errno::EXIST,
    );
    guard.write(scratch.path("outside/in"), "created").unwrap();
    assert_eq!(scratch.read("ws/new"), "created");
}

#[test]
fn resolution_needs_only_search_permission_on_ancestors() {
    drop_effective_capabilities();
    let scratch = Scratch::new();
    scratch.write_file("ws/outer/inner/f", "found").create_symlink("ws/outer/link", "inner");
    chmod(scratch.path("ws/outer"), 0o111);
    let guard = create_guard(scratch.policy().read("."));
    assert_errno(guard.read_dir("outer"), Errno::ACCESS);
    for path in ["outer/inner/f", "outer/link/f", "outer/./inner/../inner/f"] {
        assert_eq!(guard.read_to_string(path).unwrap(), "found");
    }
    chmod(scratch.path("ws/outer"), 0o666);
    assert_errno(guard.open("outer/inner/f"), Errno::ACCESS);
    chmod(scratch.path("ws/outer"), 0o755);
}

#[test]
fn forty_symlinks_are_followed_and_more_or_a_cycle_give_eloop() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/0", "end")
        .create_symlink("ws/ping", "pong")
        .create_symlink("ws/pong", "ping");
    for index in 1..=41 {
        scratch.create_symlink(format!("ws/{index}"), (index - 1).to_string());
    }
    let guard = create_guard(scratch.policy().write("."));
    assert_eq!(guard.read_to_string("40").unwrap(), scratch.read("ws/40"));
    for path in ["41", "ping", "ping/x"] {
        assert_eq!(rustix::fs::stat(scratch.workspace.join(path)).unwrap_err(), Errno::LOOP);
        assert_errno(guard.open(path), Errno::LOOP);
        assert_errno(guard.create(path), Errno::LOOP);
    }
}

#[test]
fn dotdot_after_a_symlink_is_the_parent_of_its_target() {
    let scratch = Scratch::new();
    scratch
        .create_dir("ws/deep/target")
        .write_file("ws/deep/f", "beside the target")
        .write_file("ws/f", "beside the link");
    scratch.create_symlink("ws/link", "deep/target");
    let guard = create_guard(scratch.policy().read("."));
    assert_eq!(guard.read_to_string("link/../f").unwrap(), "beside the target");
    assert_errno(guard.open("missing/../f"), Errno::NOENT);
}

#[test]
fn check_normalizes_absent_components_lexically() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/dangling", "gone/far").create_symlink("ws/out", "../outside");
    let guard = create_guard(scratch.policy().write("."));
    assert_eq!(
        guard.check(Access::Write, "dangling/a/../b").unwrap().path,
        scratch.path("ws/gone/far/b")
    );
    assert_not_granted(guard.check(Access::Read, "missing/../../outside/secret"));
    assert_not_granted(guard.check(Access::Read, "missing/../out/secret"));
    assert_eq!(list_directory(&scratch.workspace), ["dangling", "out"]);
}

#[test]
fn a_trailing_slash_requires_a_directory_and_a_directory_cannot_be_written() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/file", "kept")
        .create_dir("ws/dir")
        .create_symlink("ws/link", "file")
        .create_symlink("ws/trailing-slash", "file/");
    let guard = create_guard(scratch.policy().write("."));
    for path in ["file/", "file/.", "link/", "trailing-slash"] {
        assert_errno(guard.open(path), Errno::NOTDIR);
    }
    for path in ["dir", "dir/", "dir/..", "absent/"] {
        assert_errno(guard.create(path), Errno::ISDIR);
        assert_errno(guard.stage(path), Errno::ISDIR);
    }
    assert_eq!(guard.read_to_string("link").unwrap(), "kept");
}

#[test]
fn the_root_and_paths_that_end_in_a_dot_or_a_slash_locate_a_directory() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/a/b");
    let guard = create_guard(scratch.policy().read("/"));
    let (root, a) = (std::path::PathBuf::from("/"), scratch.path("ws/a"));
    for (path, resolved) in [("/", &root), ("/..", &root), ("a/", &a), ("a/.", &a), ("a/b/..", &a)]
    {
        let object = guard.locate(Access::Read, path).unwrap();
        assert_eq!(
            (object.path(), object.identity()),
            (resolved.as_path(), get_identity(resolved)),
            "{path}"
        );
    }
}

#[test]
fn empty_paths_nul_bytes_and_magic_links_to_pipes_are_refused() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "");
    let guard = create_guard(scratch.policy().write("."));
    guard.open("f").unwrap();
    assert_errno(guard.open(""), Errno::NOENT);
    assert_errno(guard.open("f\0x"), Errno::INVAL);
    // This is a magic link: its target reads `pipe:[…]`, which only the kernel can follow.
    let (reader, _writer) = std::io::pipe().unwrap();
    let link = format!("/proc/self/fd/{}", reader.as_raw_fd());
    fs::metadata(&link).unwrap();
    assert_not_granted(guard.open(link));
}

#[test]
fn a_proc_fd_symlink_is_judged_at_its_target() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "granted");
    let guard = create_guard(scratch.policy().read(".").read("/proc"));
    let files = ["ws/f", "outside/secret"].map(|path| fs::File::open(scratch.path(path)).unwrap());
    let [granted_link, ungranted_link] =
        files.each_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
    assert_eq!(guard.read_to_string(granted_link).unwrap(), "granted");
    assert_not_granted(guard.open(ungranted_link));
}

#[test]
fn a_located_object_is_unaffected_by_a_later_rename() {
    let scratch = Scratch::new();
    scratch.write_file("ws/dir/secret", "harmless");
    let (guard, judged) =
        (create_guard(scratch.policy().write(".")), get_identity(scratch.path("ws/dir/secret")));
    let object = guard.locate(Access::Read, "dir/secret").unwrap();
    let mut staged = guard.stage("dir/secret").unwrap();
    fs::rename(scratch.path("ws/dir"), scratch.path("ws/moved")).unwrap();
    scratch.create_symlink("ws/dir", "../outside");

    assert_eq!(rustix::fs::fstat(&object).unwrap().st_ino, judged.ino);
    std::io::Write::write_all(&mut staged, b"new").unwrap();
    staged.commit().unwrap();
    assert_eq!(
        (&*scratch.read("ws/moved/secret"), &*scratch.read("ws/dir/secret")),
        ("new", SECRET)
    );
}

#[test]
fn replacing_a_granted_directory_with_a_symlink_grants_nothing() {
    let scratch = Scratch::new();
    scratch.write_file("ws/data/secret", "harmless");
    let guard = create_guard(scratch.policy().write("data"));
    guard.open("data/secret").unwrap();
    fs::remove_dir_all(scratch.path("ws/data")).unwrap();
    scratch.create_symlink("ws/data", "../outside");
    assert_not_granted(guard.open("data/secret"));
    assert_not_granted(guard.create("data/new"));
}

#[test]
fn a_path_may_be_non_unicode_and_may_resolve_beyond_path_max() {
    let scratch = Scratch::new();
    let guard = create_guard(scratch.policy().write("."));
    guard.write(OsStr::from_bytes(b"a\xff\n"), "odd").unwrap();
    assert_eq!(scratch.read(OsStr::from_bytes(b"ws/a\xff\n")), "odd");

    let deep = vec!["d".repeat(250); 12].join("/");
    scratch.create_dir(format!("ws/{deep}")).create_symlink("ws/far", &deep);
    guard.create_dir_all(format!("far/{deep}")).unwrap();
    guard.write(format!("far/{deep}/../f"), "deep").unwrap();
    assert_eq!(scratch.read(format!("ws/far/{deep}/../f")), "deep");
    assert_errno(guard.open(format!("{deep}/{deep}")), Errno::NAMETOOLONG);
}

#[test]
fn a_nosymfollow_mount_is_respected() {
    run_in_mount_namespace(|| {
        use rustix::mount::{MountFlags, mount_remount};
        let scratch = Scratch::new();
        let _mount = ScopedMount::tmpfs(&scratch.workspace, c"");
        scratch.write_file("ws/f", "").create_symlink("ws/link", "f");
        let guard = create_guard(scratch.policy().read("."));
        guard.open("link").unwrap();
        mount_remount(&scratch.workspace, MountFlags::BIND | MountFlags::NOSYMFOLLOW, "").unwrap();
        assert_errno(guard.open("link"), Errno::LOOP);
    });
}

#[test]
fn the_guard_applies_protected_symlinks_as_the_kernel_does() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "").create_symlink("ws/shared/link", "../f");
    chmod(scratch.path("ws/shared"), 0o1777);
    if is_root() {
        std::os::unix::fs::lchown(scratch.path("ws/shared/link"), Some(4242), None).unwrap();
    }
    let guard = create_guard(scratch.policy().read("."));
    let assert_matches_kernel = || {
        let kernel_errno =
            fs::File::open(scratch.path("ws/shared/link")).err().map(|error| error.raw_os_error());
        assert_eq!(guard.open("shared/link").err().map(|error| error.raw_os_error()), kernel_errno);
    };
    assert_matches_kernel();
    if is_root() && is_in_vm() {
        let sysctl_path = "/proc/sys/fs/protected_symlinks";
        let before = fs::read_to_string(sysctl_path).unwrap();
        fs::write(sysctl_path, if before == "0\n" { "1" } else { "0" }).unwrap();
        assert_matches_kernel();
        fs::write(sysctl_path, before).unwrap();
    }
}
