//! The policy digest. Journals record it, so its input is a stored format: it shares no text with
//! messages, and a new policy key may add a record only when the policy uses that key.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::grants::{Deny, FrozenPolicy};
use crate::path::path_bytes;

/// The hex SHA-256 of the policy's sorted, distinct, NUL-separated records.
pub(super) fn compute_digest(frozen: &FrozenPolicy) -> String {
    let FrozenPolicy { net, system, may_read_proc, portable_names, .. } = frozen;
    let mut records =
        vec![format!("{} {system} {may_read_proc} {portable_names}", net.name()).into_bytes()];
    for (index, layer) in frozen.layers.iter().enumerate() {
        records.push(format!("{index} {}", layer.unrestricted).into_bytes());
        records.extend(layer.grants.iter().map(|grant| {
            [format!("{index} {} ", grant.access.name()).as_bytes(), path_bytes(&grant.text())]
                .concat()
        }));
    }
    records.extend(frozen.denies.iter().map(encode_deny));
    records.extend(frozen.variables.list_digest_records());
    records.extend(frozen.private_home.iter().map(|_| b"private-home".to_vec()));
    records.extend(frozen.network_rules.list_digest_records().map(String::into_bytes));
    records.sort_unstable();
    records.dedup();
    hex::encode(Sha256::digest(records.join(&0)))
}

fn encode_deny(deny: &Deny) -> Vec<u8> {
    let mut record = String::from(match deny {
        Deny { writes_only: true, .. } => "deny-write ",
        Deny { is_redaction: true, .. } => "redact ",
        _ => "deny ",
    });
    let escape = |bytes: &[u8]| String::from_iter(bytes.iter().map(|b| format!("\\x{b:02x}")));
    for chunk in path_bytes(&deny.text()).utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_escaped(character) {
                record += &escape(character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                record.push(character);
            }
        }
        record += &escape(chunk.invalid());
    }
    if deny.protects_policy_file {
        record += " (a policy file)";
    }
    // The control character separates the fields, because the deny's text has none unescaped.
    let exceptions = deny.exceptions.iter().map(|exception| exception.text());
    for exception in BTreeSet::from_iter(exceptions) {
        record += &format!("\x01except {}", hex::encode(path_bytes(&exception)));
    }
    record.into_bytes()
}

/// This set is part of the format, unlike the set that messages escape, which may grow.
fn is_escaped(character: char) -> bool {
    matches!(
        u32::from(character),
        0..=0x1f | 0x7f..=0x9f | 0x61c | 0x200e | 0x200f | 0x2028..=0x202e | 0x2066..=0x2069
    )
}
