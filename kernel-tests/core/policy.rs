//! Parsing policy files, and the errors that `freeze` reports.

use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use pinfold::{Net, Policy, Result};
use rustix::io::Errno;

use crate::support::{
    Scratch, assert_contains, assert_denied, assert_errno, create_guard, expect_policy_error,
};

fn load_policy(scratch: &Scratch, bytes: impl AsRef<[u8]>) -> Result<Policy> {
    let path = scratch.write_file("policy.toml", bytes).path("policy.toml");
    Ok(scratch.policy().merge(Policy::from_file(path)?))
}

fn get_digest(policy: Policy) -> String {
    policy.freeze().unwrap().digest().into()
}

#[test]
fn a_policy_file_error_names_the_file_the_line_and_the_fix() {
    let cases = [
        ("reed = ['a']", 3, "unknown key `reed`; did you mean `read`?"),
        ("deny_write = ['a']", 3, "did you mean `deny-write`?"),
        ("[network]", 3, "unknown key `network`; did you mean `net`?"),
        ("read = [\n'a',\n7]", 5, "`read` takes a list of quoted strings"),
        ("net = true", 3, r#""off" or "on""#),
        ("net = 'yes'", 3, "choose from off, on"),
        ("profile = ['ruby']", 3, "unknown profile `ruby`"),
        ("system = 'no'", 3, "true or false"),
        ("exec = []", 3, "could run nothing"),
        ("read = [a]", 3, "read = [a]"),
        ("read = 'a'\nread = 'b'", 4, "duplicate"),
        ("deny = [\n'a',\n'${hme}/.ssh']", 5, "did you mean `${home}`?"),
        ("env = ['=x']", 3, "NAME or NAME=VALUE"),
        (r#""\u001b[2J" = 1"#, 3, r"\x1b[2J"),
    ];
    let scratch = Scratch::new();
    for (text, line, expected_message) in cases {
        for newline in ["\n", "\r\n"] {
            let text = format!("# A comment.\n\n{text}\n").replace('\n', newline);
            let error = expect_policy_error(load_policy(&scratch, text).and_then(Policy::freeze));
            assert_contains(&error, &format!("policy.toml, line {line}: "));
            assert_contains(&error, expected_message);
        }
    }
}

#[test]
fn a_byte_order_mark_crlf_and_blank_lines_are_ignored() {
    let scratch = Scratch::new();
    let expected_digest = get_digest(load_policy(&scratch, "read = ['a']\nnet = 'on'").unwrap());
    for text in ["\u{feff}read = ['a']\nnet = 'on'\n", "\r\n  \r\nread = 'a'\r\n\r\nnet = 'on'\r\n"]
    {
        assert_eq!(get_digest(load_policy(&scratch, text).unwrap()), expected_digest);
    }
    assert_ne!(get_digest(load_policy(&scratch, "").unwrap()), expected_digest);
}

#[test]
fn a_file_that_is_not_utf8_is_an_error() {
    let scratch = Scratch::new();
    let encode_utf16 =
        |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let latin1 = b"\nread = ['caf\xe9']".to_vec();
    for (bytes, line) in
        [(encode_utf16("\u{feff}net = 'on'"), 1), (encode_utf16("net = 'on'"), 1), (latin1, 2)]
    {
        assert_contains(
            expect_policy_error(load_policy(&scratch, bytes)),
            &format!("line {line}: this is not UTF-8 text"),
        );
    }
}

#[test]
fn a_policy_file_may_be_a_pipe_but_not_missing_or_a_directory() {
    let scratch = Scratch::new();
    assert_errno(Policy::from_file(scratch.path("absent")), Errno::NOENT);
    assert_errno(Policy::from_file(&scratch.workspace), Errno::ISDIR);
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, b"net = 'on'").unwrap();
    drop(writer);
    let policy = Policy::from_file(format!("/proc/self/fd/{}", reader.as_raw_fd())).unwrap();
    assert_eq!(policy.freeze().unwrap().net(), Net::On);
}

#[test]
fn a_no_break_space_is_named_in_the_error() {
    assert_contains(expect_policy_error(Policy::from_toml("net =\u{a0}'off'")), "U+00A0");
}

#[test]
fn a_path_that_would_never_match_is_an_error() {
    let cases = [
        (&b""[..], "empty"),
        (b"a\0b", "no NUL"),
        (b"caf\xe9", "must be Unicode"),
        (b"$HOME/.ssh", "`${home}`"),
        (b"~root/.ssh", "only `~`"),
        (b"${HOME}/.ssh", "did you mean `${home}`?"),
        (b"${home", "unknown variable"),
        (b"a/${home}", "can only begin a path"),
    ];
    let scratch = Scratch::new();
    for (path, expected_message) in cases {
        assert_contains(
            expect_policy_error(scratch.policy().deny(OsStr::from_bytes(path)).freeze()),
            expected_message,
        );
    }
    assert_denied(create_guard(scratch.policy().write(".").deny("./$HOME")).create("$HOME"));
}

#[test]
fn an_anchor_that_is_missing_or_not_unicode_is_an_error_where_it_is_used() {
    let scratch = Scratch::new();
    scratch
        .create_dir(OsStr::from_bytes(b"\xff"))
        .create_symlink("non-unicode", OsStr::from_bytes(b"\xff"));
    for (home, expected_message) in
        [("absent", "cannot be resolved"), ("non-unicode", "is not Unicode")]
    {
        let policy = scratch.policy().home(scratch.path(home)).read(".");
        policy.clone().freeze().unwrap();
        assert_contains(expect_policy_error(policy.deny("~/private").freeze()), expected_message);
    }
}

#[test]
fn unsupported_grants_under_proc_and_dev_are_errors() {
    let create_empty_policy = || Policy::new().system(false);
    create_empty_policy().read("/proc/cpuinfo").read("/proc").freeze().unwrap();
    create_empty_policy().read("/proc").read("/proc/cpuinfo").freeze().unwrap();
    for policy in [
        create_empty_policy(),
        create_empty_policy().read("/*.txt"),
        create_empty_policy().connect("/"),
    ] {
        assert_contains(
            expect_policy_error(policy.read("/proc/cpuinfo").freeze()),
            "granted whole",
        );
    }
    assert_contains(
        expect_policy_error(Policy::new().write("/proc/sys").freeze()),
        "granted whole",
    );
    assert_contains(expect_policy_error(Policy::new().write("/dev").freeze()), "device grant");
}

#[test]
fn the_digest_distinguishes_policies_but_ignores_rule_order_and_variable_values() {
    let scratch = Scratch::new();
    let create_base_policy = || scratch.policy().read("a").deny("b").env("TOKEN=one");
    assert_eq!(
        get_digest(create_base_policy()),
        get_digest(scratch.policy().env("TOKEN=two").deny("./b").read("a/"))
    );
    let variants = [
        create_base_policy(),
        create_base_policy().write("a"),
        create_base_policy().deny_write("c"),
        create_base_policy().env("OTHER"),
        create_base_policy().net(Net::On),
        create_base_policy().system(false),
        create_base_policy().portable_names(true),
        create_base_policy().within(create_base_policy()),
    ];
    assert_eq!(std::collections::BTreeSet::from(variants.map(get_digest)).len(), 8);
}
