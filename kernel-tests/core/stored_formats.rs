//! Files in version 1 of each format, which every later release must still read.

use pinfold::journal::{records, verify};
use pinfold::{Access, Journal, Net, Policy};
use sha2::{Digest, Sha256};

use crate::support::{Scratch, append_test_event, assert_contains, assert_denied, create_guard};

const JOURNAL: &[u8] = include_bytes!("../../fixtures/stored/journal-v1.jsonl");
const HEAD: &str = "f52a2fa8aa41851c36e99c9ad0e1a2b48e61d2ed8264061fc401dc0f7690bb77";
const POLICY: &str = include_str!("../../fixtures/stored/policy-v1.toml");

#[test]
fn a_stored_journal_can_be_verified_displayed_and_appended_to() {
    assert_eq!(verify(JOURNAL, None).unwrap().head, HEAD);
    let pin = records(JOURNAL).nth(1).unwrap().unwrap().to_string();
    assert_contains(
        pin,
        "fs.pinned        access=read judged=/srv/job/src dev=2049 ino=18446744073709551615",
    );

    let scratch = Scratch::new();
    append_test_event(
        &Journal::open(scratch.write_file("journal", JOURNAL).path("journal")).unwrap(),
        "later",
    )
    .unwrap();
    let continued = verify(scratch.read("journal").as_bytes(), Some(HEAD)).unwrap();
    assert_eq!(continued.events as usize, records(JOURNAL).count() + 1);
}

#[test]
fn a_stored_policy_file_equals_the_policy_built_in_code() {
    let scratch = Scratch::new();
    let built = scratch
        .policy()
        .read("src")
        .read("docs/**/*.md")
        .read("~/notes")
        .write("out/")
        .exec("tools/**");
    let built = built.deny("**/.env").deny("${xdg_config}/app/token").deny_write("out/lock");
    let built = built.connect("run/agent.sock").device("/dev/kvm").env("CC").env("MODE=release");
    let built = built.profile(pinfold::Profile::Go).net(Net::On).system(false).portable_names(true);
    let stored = scratch.policy().merge(Policy::from_toml(POLICY).unwrap());
    assert_eq!(stored.clone().freeze().unwrap().digest(), built.freeze().unwrap().digest());
    let guard = create_guard(stored);
    guard.check(Access::Write, "out/f").unwrap();
    assert_denied(guard.check(Access::Read, "out/.env"));
}

/// The stored policy without its profile, whose grants depend on the host's toolchain.
fn parse_host_independent_policy() -> Policy {
    Policy::from_toml(&POLICY.replace("profile = [\"go\"]", "")).unwrap().cwd("/").home("/")
}

#[test]
fn the_digest_of_a_stored_policy_is_stable() {
    let stored = parse_host_independent_policy();
    let outer_layer = Policy::unrestricted().system(false).deny("app[2]/a?/*.pem").deny("a/../b");
    let escaped = outer_layer.deny_write("./caf\u{e9} \\\n\u{1b}\u{202e}\u{200b}'\"");
    let digests = [stored.clone(), stored.within(escaped)]
        .map(|policy| policy.freeze().unwrap().digest().to_owned());
    assert_eq!(
        digests,
        [
            "d3dda0f15379dc04deb7d560da64a0498050bf6360412aed168de6b191ac0efe",
            "65c89f924bf95f9028797bde91d45021224a65e5e801a577034777adcd3c347a",
        ]
    );
}

#[test]
fn the_digest_input_for_a_policy_file_is_stable() {
    let scratch = Scratch::new();
    let path = scratch.write_file("job.toml", "system = false").path("job.toml");
    let input = format!(
        "0 false\0deny-write {} (a policy file)\0off false false false",
        path.to_str().unwrap()
    );
    let grants = Policy::from_file(&path).unwrap().freeze().unwrap();
    assert_eq!(grants.digest(), hex::encode(Sha256::digest(input)));
}
