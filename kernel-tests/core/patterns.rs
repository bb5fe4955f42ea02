//! Patterns in grants and in denies.

use pinfold::Access;

use crate::support::{
    SECRET, Scratch, assert_ancestor_of_deny, assert_contains, assert_denied, assert_not_granted,
    create_guard, expect_policy_error,
};

#[test]
fn a_grant_pattern_covers_its_matches_but_not_its_prefix() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/src/a.rs", "")
        .write_file("ws/src/deep/b.rs", "")
        .write_file("ws/src/key", "");
    scratch.create_symlink("ws/src/link.rs", "key");
    let guard = create_guard(scratch.policy().read("src/**/*.rs").write("src/*.log"));
    guard.open("src/a.rs").unwrap();
    guard.open("src/deep/b.rs").unwrap();
    guard.write("src/new.log", "").unwrap();
    guard.write_atomic("src/new.log", "").unwrap();
    assert_not_granted(guard.open("src/key"));
    assert_not_granted(guard.open("src/link.rs"));
    assert_not_granted(guard.read_dir("src"));
    assert_not_granted(guard.create("src/deep/new.log"));
    assert_not_granted(guard.create("src/NEW.LOG"));
    assert_not_granted(guard.rename("src/new.log", "src/new.rs"));
}

#[test]
fn brackets_without_a_star_are_literal_in_a_grant_and_also_a_class_in_a_deny() {
    let scratch = Scratch::new();
    for directory in ["app[2]", "app2", "app3"] {
        scratch
            .write_file(format!("ws/{directory}/private"), SECRET)
            .write_file(format!("ws/{directory}/public"), "");
    }
    let grant_guard = create_guard(scratch.policy().read("app[2]"));
    grant_guard.open("app[2]/public").unwrap();
    assert_not_granted(grant_guard.open("app2/public"));

    let guard = create_guard(scratch.policy().write(".").deny("app[2]/private"));
    assert_denied(guard.open("app[2]/private"));
    assert_denied(guard.open("app2/private"));
    guard.open("app3/private").unwrap();
    guard.create("app[2]/public").unwrap();
}

#[test]
fn an_anchor_is_never_a_pattern() {
    let scratch = Scratch::new();
    scratch.write_file("a*/f", "").write_file("ab/f", "");
    let guard = create_guard(scratch.policy().cwd(scratch.path("a*")).read("."));
    guard.open("f").unwrap();
    assert_not_granted(guard.open("../ab/f"));
}

#[test]
fn a_deny_pattern_covers_every_interpretation() {
    let cases = [
        ("**/.env", ".env", ".envy"),
        ("**/.env", "a/b/.ENV/x", "a/b/env"),
        ("*/guard.txt", "a/guard.txt", "a/b/guard.txt"),
        (".env{,.local}", ".env", ".env.example"),
        ("caf?.txt", "café.txt", "cafés.txt"),
        ("[äö]*.key", "Ä1.key", "ü1.key"),
        ("[id]*", "[id].key", "x"),
        ("[*", "[x", "x"),
        ("*.", "name.", "name"),
        ("*.pem", "two\nlines.pem", "pem"),
    ];
    let scratch = Scratch::new();
    for (deny, covered, not_covered) in cases {
        println!("{deny}");
        let guard = create_guard(scratch.policy().system(false).write(".").deny(deny));
        assert_denied(guard.check(Access::Read, covered));
        guard.check(Access::Write, not_covered).unwrap();
    }
}

#[test]
fn a_deny_pattern_covers_the_target_of_a_matching_symlink() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/store/one", SECRET)
        .write_file("ws/store/two/key", SECRET)
        .write_file("ws/store/allowed", "");
    scratch
        .create_symlink("ws/a.pem", "store/one")
        .create_symlink("ws/apps/linked", "../store/two");
    let guard = create_guard(scratch.policy().write(".").deny("*.pem").deny("apps/*/key"));
    for name in ["a.pem", "store/one", "apps/linked/key", "store/two/key"] {
        assert_denied(guard.open(name));
    }
    scratch.create_symlink("ws/later.pem", "store/allowed");
    assert_denied(guard.open("later.pem"));
}

#[test]
fn renames_and_links_cannot_move_entries_into_or_out_of_a_deny_pattern() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/apps/a/key", SECRET)
        .write_file("ws/apps/b/other", "")
        .write_file("ws/ready/key", "");
    let guard = create_guard(scratch.policy().write(".").deny("apps/*/key"));
    assert_ancestor_of_deny(guard.rename("apps/a", "a"));
    assert_ancestor_of_deny(guard.rename("apps", "moved"));
    assert_ancestor_of_deny(guard.remove_dir_all("apps/a"));
    assert_ancestor_of_deny(guard.rename("ready", "apps/c"));
    assert_ancestor_of_deny(guard.symlink("../ready", "apps/c"));
    guard.symlink("../ready", "link").unwrap();
    assert_ancestor_of_deny(guard.rename("link", "apps/c"));
    assert_ancestor_of_deny(guard.hard_link("link", "apps/c"));
    guard.rename("apps/b", "b").unwrap();
    guard.rename("b", "apps/c").unwrap();
    guard.remove_dir_all("apps/c").unwrap();
}

#[test]
fn a_malformed_pattern_is_an_error_that_names_the_cause() {
    let scratch = Scratch::new();
    let cases =
        [("[a*", "`[` is not closed"), ("{a,*", "`{` is not closed"), ("[z-a]*", "backwards")];
    for (pattern, expected_message) in cases {
        assert_contains(
            expect_policy_error(scratch.policy().read(pattern).freeze()),
            expected_message,
        );
    }
    assert_contains(
        expect_policy_error(scratch.policy().deny("*/../x").freeze()),
        "`..` cannot follow a pattern",
    );
}
