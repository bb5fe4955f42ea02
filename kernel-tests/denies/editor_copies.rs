//! A deny covers the copies that an editor keeps beside the denied file.

use crate::support::{CallSequence, build_jailed_probe, for_each_broker_arm};

#[test]
fn swap_files_and_backups_of_a_denied_file_are_denied() {
    let copies = [".env.swp", "..env.swp", ".env~", "#.env#", ".a.pem.swp", "a.pem.save"];
    let entries = [&copies[..], &[".env", "a.pem", "notes~", ".notes.swp", "locked~"]].concat();
    let denied =
        copies.iter().flat_map(|name| [format!("! read {name}"), format!("! rename {name} x")]);
    let allowed = ["read notes~", "read .notes.swp", "rename locked~ y"].map(String::from);
    let calls: Vec<_> = denied.chain(allowed).collect();
    let sequence = CallSequence::new(&entries, &calls);
    let flags = "--write . --deny .env --deny ./*.pem --deny-write locked";
    for_each_broker_arm(|arm| sequence.verify(|scratch| build_jailed_probe(arm, scratch, flags)));
}
