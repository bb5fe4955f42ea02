//! The `private-home` key, and patterns in `env`.

use std::fs;

use pinfold::Policy;

use crate::support::{
    SECRET, Scratch, assert_contains, expect_policy_error, for_each_shell, split_words,
};

#[test]
fn the_private_home_persists_and_links_to_the_granted_files() {
    for_each_shell(|fixture| {
        fixture.scratch.write_file("home/.config/tool/settings", "granted\n");
        fixture.scratch.write_file("home/.config/token", SECRET);
        let flags = split_words("--write . --private-home --read ~/.config/tool");
        let script = "mkdir ~/.cache ~/.config/new; echo saved > ~/.config/new/state; echo $HOME";
        let home = fixture.run_in_jail(&flags, script).expect_success();
        assert!(home.starts_with(fixture.scratch.path("home/.cache/pinfold").to_str().unwrap()));
        let script = "cat ~/.config/new/state ~/.config/tool/settings; test ! -e ~/.config/token";
        assert_eq!(fixture.run_in_jail(&flags, script).expect_success(), "saved\ngranted\n");
        fixture.assert_hidden(&flags, &["home/.config/token"]);
        assert!(!fixture.scratch.path("home/.config/new").exists());

        fixture.scratch.create_dir("other");
        fixture.set_cwd("other");
        fixture.run_in_jail(&flags, "test ! -e ~/.config/new").expect_success();
    });
}

#[test]
fn a_symlink_in_the_private_home_is_not_followed() {
    for_each_shell(|fixture| {
        fixture.scratch.write_file("home/.config/tool/settings", "granted\n");
        let script = r#"ln -s "$1/outside" ~/.config"#;
        fixture.run_in_jail(&split_words("--write . --private-home"), script).expect_success();
        let flags = split_words("--write . --private-home --read ~/.config/tool");
        fixture.run_in_jail(&flags, "! cat ~/.config/secret").expect_success();
        assert_eq!(fs::read_dir(fixture.scratch.path("outside")).unwrap().count(), 1);
    });
}

#[test]
fn conflicting_or_malformed_env_entries_are_errors() {
    let scratch = Scratch::new();
    let get_error = |policy: Policy| expect_policy_error(policy.freeze()).to_string();
    assert_contains(get_error(scratch.policy().private_home(true).env("HOME=/x")), "private-home");
    assert_contains(get_error(scratch.policy().env("AWS_{A")), "not closed");
    let message = get_error(scratch.policy().env(format!("AWS_*={SECRET}")));
    assert!(message.contains("cannot have a value") && !message.contains(SECRET), "{message}");
}

#[test]
fn an_env_pattern_passes_the_variables_that_every_layer_allows() {
    for_each_shell(|fixture| {
        for name in ["AWS_KEY", "AWS_REGION", "OTHER"] {
            fixture.set_env(name, name.to_lowercase());
        }
        fixture.scratch.write_file("site.toml", "read = '.'\nenv = ['*_REGION', 'OTHER']");
        for (flags, expected) in [
            ("", ",,"),
            ("--env AWS_*", "aws_key,aws_region,"),
            ("--env * --env OTHER=set", "aws_key,aws_region,set"),
            ("--env AWS_* --within ../site.toml", ",aws_region,"),
            ("--env * --within ../site.toml", ",aws_region,other"),
            ("--env AWS_KEY=set --env AWS_REGION=set --within ../site.toml", ",set,"),
        ] {
            let flags = [split_words("--read ."), split_words(flags)].concat();
            let output = fixture.run_in_jail(&flags, r#"printf %s "$AWS_KEY,$AWS_REGION,$OTHER""#);
            assert_eq!(output.expect_success(), expected, "{flags:?}");
        }
    });
}
