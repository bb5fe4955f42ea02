//! Serializing and parsing one line of a journal file.

use std::borrow::Cow;
use std::io;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Event;
use crate::escape::printable_json;

const VERSION: u64 = 1;
/// Well above the size of the largest argv that `execve` accepts.
pub(super) const MAX_LINE_BYTES: u64 = 64 << 20;
const LINE_PREFIX: &[u8] = br#"{"v":1,"seq":"#;
pub(super) const NOT_A_JOURNAL_LINE: &str = "is not a journal line";

/// The `seq` and `prev` values of the next line.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ChainLink {
    pub seq: u64,
    pub prev: [u8; 32],
}

pub(super) fn hash_line(line: &[u8]) -> [u8; 32] {
    Sha256::digest(line).into()
}

/// Appends the line for `event` to `buffer`, and advances `link`.
pub(super) fn write_line(
    buffer: &mut Vec<u8>,
    link: &mut ChainLink,
    time: &str,
    run: &str,
    event: &Event,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        v: u64,
        seq: u64,
        prev: &'a str,
        time: &'a str,
        run: &'a str,
        #[serde(flatten)]
        event: &'a Event,
    }
    let start = buffer.len();
    let mut digits = [0; 64];
    hex::encode_to_slice(link.prev, &mut digits).expect("32 bytes are 64 digits");
    let prev = str::from_utf8(&digits).expect("hex digits are ASCII");
    let json = serde_json::to_string(&Line { v: VERSION, seq: link.seq, prev, time, run, event })?;
    buffer.extend_from_slice(printable_json(&json).as_bytes());
    if (buffer.len() - start) as u64 >= MAX_LINE_BYTES {
        return Err(io::Error::other("an event is past the limit of 64 MiB for a line"));
    }
    *link = ChainLink { seq: link.seq + 1, prev: hash_line(&buffer[start..]) };
    buffer.push(b'\n');
    Ok(())
}

/// The fields that chain verification reads.
#[derive(Deserialize)]
pub(super) struct Header<'a> {
    v: u64,
    pub seq: u64,
    pub prev: &'a str,
    #[serde(borrow)]
    pub event: Cow<'a, str>,
    pub after: Option<&'a str>,
    pub sha256: Option<&'a str>,
}

pub(super) enum ParsedLine<'a> {
    Complete(Header<'a>),
    /// A prefix of a line, left by a crash during a write.
    Torn,
}

pub(super) fn parse_line(line: &[u8]) -> Result<ParsedLine<'_>, String> {
    let has_line_prefix = |text: &[u8]| text.iter().zip(LINE_PREFIX).all(|(a, b)| a == b);
    // After a power failure, a file can have its new size with zeros in place of unwritten data.
    let written_length = line.iter().rposition(|&b| b != 0).map_or(0, |last| last + 1);
    if written_length < line.len() && has_line_prefix(&line[..written_length]) {
        return Ok(ParsedLine::Torn);
    }
    // serde would also deserialize a struct from an array.
    if !line.starts_with(b"{") {
        return Err(NOT_A_JOURNAL_LINE.into());
    }
    match serde_json::from_slice::<Header>(line) {
        Ok(_) if str::from_utf8(line).is_err() => Err(NOT_A_JOURNAL_LINE.into()),
        Ok(header) if header.v == VERSION && header.seq < u64::MAX >> 1 => {
            Ok(ParsedLine::Complete(header))
        }
        Ok(header) if header.v != VERSION => {
            Err(format!("has format version {}, and this pinfold supports {VERSION}", header.v))
        }
        Err(error) if error.is_eof() && has_line_prefix(line) => Ok(ParsedLine::Torn),
        _ => Err(NOT_A_JOURNAL_LINE.into()),
    }
}
