//! `to_bytes` and `from_bytes` of `Policy` and `Grants`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pinfold::{Grants, Policy, Profile};

use crate::support::{Scratch, assert_contains, expect_policy_error};

fn build_policy(scratch: &Scratch) -> Policy {
    scratch.write_file(
        "outer.toml",
        "write = ['.']\nallow-host = ['*', '192.0.2.0/24:443']\nenv = ['A*']",
    );
    scratch
        .create_symlink("link", OsStr::from_bytes(b"\xff/../ws"))
        .create_dir(OsStr::from_bytes(b"\xff"));
    let policy = scratch.policy().cwd(scratch.path("link")).write("out/").read("src/**/*.rs");
    let policy = policy.deny("**/.env").except("docs/.env").redact("key").private_home(true);
    let policy = policy.env(OsStr::from_bytes(b"A=\xff")).env("A[BC]*").publish("8080:80");
    let policy = policy.allow_host("*.example.com").allow_host("192.0.2.0/25:443");
    let policy = Profile::ALL.iter().copied().fold(policy, Policy::profile);
    policy.within(Policy::from_file(scratch.path("outer.toml")).unwrap())
}

/// `Debug` prints every field.
#[test]
fn a_policy_and_its_grants_are_decoded_with_every_field() {
    let scratch = Scratch::new();
    let policy = build_policy(&scratch);
    let decoded = Policy::from_bytes(&policy.to_bytes()).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{policy:?}"));

    let grants = policy.freeze().unwrap();
    let decoded = Grants::from_bytes(&grants.to_bytes()).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{grants:?}"));
    assert_eq!((decoded.digest(), decoded.environment()), (grants.digest(), grants.environment()));
}

#[test]
fn corrupt_bytes_are_an_error() {
    let bytes = Policy::new().deny("secret").to_bytes();
    for index in 0..bytes.len() {
        let mut corrupt = bytes.clone();
        corrupt[index] ^= 1;
        expect_policy_error(Policy::from_bytes(&corrupt));
        expect_policy_error(Policy::from_bytes(&bytes[..index]));
    }
    assert_contains(expect_policy_error(Grants::from_bytes(&bytes)), "cannot decode the grants");
}
