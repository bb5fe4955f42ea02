//! The guard follows each deny to its current target, and applies it to every path of that object.

use std::fs;

use pinfold::{Access, Guard, Policy};
use rustix::io::Errno;

use crate::support::{
    SECRET, ScopedMount, Scratch, assert_ancestor_of_deny, assert_contains, assert_denied,
    assert_errno, chmod, create_guard, drop_effective_capabilities, expect_denial_rule,
    list_directory, run_in_mount_namespace,
};

/// Creates a guard with a write grant on `ws/` and one deny, `deny`.
fn create_guard_with_deny(scratch: &Scratch, deny: &str) -> Guard {
    create_guard(scratch.policy().write(".").deny(deny))
}

#[test]
fn a_deny_overrides_a_deeper_grant_in_any_order() {
    let scratch = Scratch::new();
    scratch.write_file("ws/private/sub/key", SECRET).write_file("ws/privateer", "");
    let (grants, deny) =
        (scratch.policy().write(".").write("private/sub"), scratch.policy().deny("private"));
    for guard in [grants.clone().merge(deny.clone()), deny.merge(grants)].map(create_guard) {
        assert!(!assert_denied(guard.open("private/sub/key")));
        assert_denied(guard.read_dir("private"));
        assert_denied(guard.metadata("private/absent"));
        assert_denied(guard.create("private/new"));
        assert_denied(guard.locate(Access::Exec, "private/sub/key"));
        guard.create("privateer").unwrap();
        assert_eq!(guard.read_dir(".").unwrap().count(), 2);
    }
}

#[test]
fn deny_write_still_allows_reading() {
    let scratch = Scratch::new();
    scratch.write_file("ws/hooks/run", "kept").write_file("ws/other", "");
    let guard = create_guard(scratch.policy().write(".").deny_write("hooks"));
    assert_denied(guard.create("hooks/run"));
    assert_denied(guard.write_atomic("hooks/run", ""));
    assert_denied(guard.remove_file("hooks/run"));
    assert_denied(guard.rename("other", "hooks/run"));
    assert_denied(guard.hard_link("hooks/run", "mine"));
    assert_denied(guard.symlink("../other", "hooks/new"));
    assert_eq!(guard.read_to_string("hooks/run").unwrap(), "kept");
}

#[test]
fn a_new_symlink_to_a_denied_object_is_denied_immediately() {
    let scratch = Scratch::new();
    scratch.write_file("ws/private/key", SECRET);
    let guard = create_guard_with_deny(&scratch, "private");
    guard.symlink("private/key", "file").unwrap();
    guard.symlink("private", "dir").unwrap();
    for name in ["file", "dir/key"] {
        assert_eq!(scratch.read(scratch.workspace.join(name)), SECRET);
        assert_denied(guard.open(name));
    }
    guard.remove_file("file").unwrap();
}

#[test]
fn a_deny_applies_to_the_current_target_of_its_path() {
    let scratch = Scratch::new();
    scratch.write_file("ws/a/key", "").write_file("ws/b/key", "");
    let guard = create_guard_with_deny(&scratch, "current/key");
    guard.open("a/key").unwrap();
    for (target, other) in [("a", "b"), ("b", "a")] {
        scratch.create_symlink("ws/current", target);
        assert!(assert_denied(guard.open(format!("{target}/key"))));
        guard.open(format!("{other}/key")).unwrap();
        fs::remove_file(scratch.path("ws/current")).unwrap();
    }
    guard.open("b/key").unwrap();
}

#[test]
fn a_deny_on_a_dangling_symlink_covers_the_symlink_and_its_target() {
    let scratch = Scratch::new();
    scratch
        .create_symlink("ws/link", "middle")
        .create_symlink("ws/middle", "target")
        .write_file("ws/other", "");
    let guard = create_guard_with_deny(&scratch, "link");
    for name in ["link", "middle", "target"] {
        assert_denied(guard.create(name));
    }
    assert_denied(guard.remove_file("link"));
    assert_denied(guard.rename("other", "link"));
    assert_ancestor_of_deny(guard.remove_file("middle"));
    assert_eq!(list_directory(&scratch.workspace), ["link", "middle", "other"]);
    guard.create("other").unwrap();
}

#[test]
fn a_deny_on_a_symlink_loop_covers_only_its_own_path() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/loop", "loop");
    for deny in ["loop", "loop/key"] {
        let guard = create_guard_with_deny(&scratch, deny);
        expect_denial_rule(guard.remove_file("loop"));
        guard.create("other").unwrap();
    }
}

#[test]
fn commit_fails_if_a_deny_now_resolves_to_the_staged_file() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "old");
    let staged = create_guard_with_deny(&scratch, "link").stage("f").unwrap();
    scratch.create_symlink("ws/link", "f");
    assert_denied(staged.commit());
    assert_eq!((scratch.read("ws/f"), list_directory(&scratch.workspace).len()), ("old".into(), 2));
}

#[test]
fn a_hard_link_to_a_denied_file_is_denied_and_not_truncated() {
    for deny in ["key.pem", "*.pem", "**/key.*"] {
        let scratch = Scratch::new();
        scratch.write_file("ws/key.pem", SECRET).write_file("ws/plain", "");
        let guard = create_guard_with_deny(&scratch, deny);
        assert_denied(guard.hard_link("key.pem", "copy"));
        fs::hard_link(scratch.path("ws/key.pem"), scratch.path("ws/copy")).unwrap();
        assert!(assert_denied(guard.open("copy")));
        assert_denied(guard.create("copy"));
        assert_denied(
            guard.open_with("copy", pinfold::OpenOptions::new().write(true).truncate(true)),
        );
        assert_eq!(scratch.read("ws/copy"), SECRET);
        guard.hard_link("plain", "twin").unwrap();
        guard.open("twin").unwrap();
    }
}

#[test]
fn a_bind_mount_does_not_bypass_a_deny() {
    run_in_mount_namespace(|| {
        let scratch = Scratch::new();
        scratch
            .write_file("ws/conf/private/sub/key", SECRET)
            .write_file("ws/conf/open", "")
            .write_file("ws/single", "");
        scratch.create_dir("ws/above it").create_dir("ws/beneath");
        let guards =
            ["conf/private", "conf/priv*"].map(|deny| create_guard_with_deny(&scratch, deny));
        guards.iter().for_each(|guard| drop(guard.open("single").unwrap()));
        let _mounts = [
            ScopedMount::bind(scratch.path("ws/conf"), scratch.path("ws/above it")),
            ScopedMount::bind(scratch.path("ws/conf/private/sub"), scratch.path("ws/beneath")),
            ScopedMount::bind(scratch.path("ws/conf/private/sub/key"), scratch.path("ws/single")),
        ];
        for guard in guards {
            for name in ["above it/private/sub/key", "beneath/key", "single"] {
                assert_eq!(scratch.read(scratch.workspace.join(name)), SECRET);
                assert!(assert_denied(guard.open(name)), "{name}");
            }
            assert_denied(guard.create("beneath/new"));
            guard.open("above it/open").unwrap();
        }
        let guard = create_guard_with_deny(&scratch, "above it/private/sub/key");
        assert_denied(guard.open("conf/private/sub/key"));
        assert_ancestor_of_deny(guard.rename("conf/private", "conf/public"));
    });
}

#[test]
fn an_overmounted_mount_does_not_hide_a_bind_mount() {
    run_in_mount_namespace(|| {
        let scratch = Scratch::new();
        scratch
            .write_file("ws/conf/sub/key", SECRET)
            .write_file("ws/conf/sub/open", "")
            .create_dir("ws/view/sub");
        let _hidden_mount = ScopedMount::tmpfs(scratch.path("ws/view/sub"), c"");
        let _overmount = ScopedMount::bind(scratch.path("ws/conf"), scratch.path("ws/view"));
        let guard = create_guard_with_deny(&scratch, "conf/sub/key");
        guard.open("view/sub/open").unwrap();
        assert_denied(guard.open("view/sub/key"));
    });
}

#[test]
fn a_denied_object_and_its_ancestors_cannot_be_moved_or_replaced() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/a/conf/key", SECRET)
        .write_file("ws/a/conf/other", "")
        .create_dir("ws/spare")
        .write_file("ws/f", "");
    let guard = create_guard_with_deny(&scratch, "a/conf/key");
    assert_denied(guard.rename("a/conf/key", "key"));
    assert_denied(guard.rename("f", "a/conf/key"));
    for ancestor in ["a", "a/conf", "a/conf/", "spare/../a"] {
        assert_ancestor_of_deny(guard.rename(ancestor, "moved"));
        assert_ancestor_of_deny(guard.rename("spare", ancestor));
        assert_ancestor_of_deny(guard.remove_dir_all(ancestor));
    }
    assert_eq!(list_directory(scratch.path("ws/a/conf")), ["key", "other"]);
    guard.rename("f", "a/conf/f").unwrap();
    guard.rename("spare", "a/spare").unwrap();
}

#[test]
fn an_absent_ancestor_of_a_deny_can_only_be_created_as_a_new_directory() {
    let scratch = Scratch::new();
    scratch.write_file("ws/prepared/hooks/run", "");
    let guard = create_guard(scratch.policy().write(".").deny_write(".git/hooks"));
    assert_ancestor_of_deny(guard.rename("prepared", ".git"));
    assert_ancestor_of_deny(guard.symlink("prepared", ".git"));
    guard.create_dir(".git").unwrap();
    assert_denied(guard.create_dir_all(".git/hooks/x"));
}

#[test]
fn a_symlink_that_a_deny_traverses_cannot_be_removed() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/real/key", SECRET)
        .create_symlink("ws/links/hop", "../real")
        .create_symlink("ws/conf", "links/hop");
    scratch.create_symlink("ws/unrelated", "real");
    let guard = create_guard_with_deny(&scratch, "conf/key");
    for name in ["conf", "links/hop"] {
        assert_ancestor_of_deny(guard.remove_file(name));
    }
    for name in ["conf", "links", "real"] {
        assert_ancestor_of_deny(guard.rename(name, "moved"));
    }
    guard.remove_file("unrelated").unwrap();
}

#[test]
fn a_directory_that_a_deny_leaves_by_dotdot_cannot_become_a_symlink() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/real/key", SECRET)
        .create_dir("ws/real/bin")
        .create_symlink("ws/conf", "real/bin/..")
        .create_dir("ws/else/where");
    let guard = create_guard_with_deny(&scratch, "conf/key");
    assert_denied(guard.open("real/key"));
    let _ = guard.remove_dir("real/bin");
    assert_ancestor_of_deny(guard.symlink("../else/where", "real/bin"));
    assert_denied(guard.open("real/key"));
}

#[test]
fn an_unsearchable_directory_in_a_deny_path_fails_closed() {
    drop_effective_capabilities();
    let scratch = Scratch::new();
    scratch.write_file("ws/key", SECRET).create_symlink("ws/conf/link", "../key");
    let guard = create_guard_with_deny(&scratch, "conf/link");
    chmod(scratch.path("ws/conf"), 0o000);
    let new_guard = Guard::new(&scratch.policy().write(".").deny("conf/link").freeze().unwrap());
    let read = guard.open("key");
    chmod(scratch.path("ws/conf"), 0o755);
    assert_errno(new_guard, Errno::ACCESS);
    assert_denied(read);
}

#[test]
fn remove_dir_all_removes_nothing_if_the_tree_has_a_hard_link_to_a_denied_file() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/key", SECRET)
        .write_file("ws/tree/a", "")
        .write_file("ws/tree/z", "")
        .write_file("ws/plain/f", "");
    fs::hard_link(scratch.path("ws/key"), scratch.path("ws/tree/m")).unwrap();
    let guard = create_guard_with_deny(&scratch, "key");
    assert_denied(guard.remove_dir_all("tree"));
    assert_eq!(list_directory(scratch.path("ws/tree")), ["a", "m", "z"]);
    guard.remove_dir_all("plain").unwrap();
}

#[test]
fn a_policy_file_cannot_be_changed_under_its_own_policy() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/conf/inner.toml", "write = ['.']")
        .write_file("ws/outer.toml", "write = ['.']");
    let load_policy = |name| Policy::from_file(scratch.path(name)).unwrap();
    let guard = create_guard(
        scratch
            .policy()
            .merge(load_policy("ws/conf/inner.toml"))
            .within(load_policy("ws/outer.toml")),
    );
    for name in ["conf/inner.toml", "outer.toml"] {
        assert_contains(guard.create(name).unwrap_err(), "(a policy file)");
        guard.open(name).unwrap();
    }
    assert_ancestor_of_deny(guard.rename("conf", "moved"));
    guard.create("conf/other.toml").unwrap();
}
