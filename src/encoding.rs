//! The binary form in which a value passes between processes with the same version of pinfold.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::PolicyError;

/// The body is not self-describing. Increment the suffix when an encoded type changes between
/// releases.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+encoding.1");

fn format_header(kind: &str) -> String {
    format!("pinfold {VERSION} {kind}\0")
}

/// Returns a header with `kind` and the version, `value` in postcard, and a CRC-32 of both.
pub(crate) fn encode(kind: &str, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = format_header(kind).into_bytes();
    postcard::to_extend(value, &mut bytes).expect("paths are encoded as bytes, which cannot fail");
    let checksum = crc32fast::hash(&bytes);
    bytes.extend(checksum.to_le_bytes());
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(kind: &str, bytes: &[u8]) -> Result<T, PolicyError> {
    let to_error = |reason: &str| PolicyError::new(format!("cannot decode the {kind}: {reason}"));
    let header = format_header(kind);
    if !bytes.starts_with(header.as_bytes()) {
        return Err(to_error(&format!("the data was not encoded as such by pinfold {VERSION}")));
    }
    let checked = bytes
        .split_last_chunk()
        .filter(|(contents, checksum)| crc32fast::hash(contents).to_le_bytes() == **checksum);
    checked
        .and_then(|(contents, _)| postcard::from_bytes_exact(contents.get(header.len()..)?).ok())
        .ok_or_else(|| to_error("the data is truncated or corrupt"))
}
