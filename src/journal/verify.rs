//! Reading a journal and verifying its hash chain.

use std::fmt;
use std::io::{self, BufRead, Read};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::line::{self, ChainLink, MAX_LINE_BYTES, ParsedLine};
use crate::escape::{printable, quoted};

/// A summary of a journal whose hash chain is valid.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// The number of events.
    pub events: u64,
    /// The hash of the last complete line. Store it elsewhere to detect a rewrite or truncation.
    pub head: String,
    /// Whether it ends in a torn line, which the next writer will record.
    pub torn_tail: bool,
}

/// Why a journal does not verify.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VerifyError {
    /// The hash chain is invalid at a line.
    #[error("line {line} {reason}")]
    Broken {
        /// The line number, starting at 1.
        line: u64,
        /// What is wrong with it.
        reason: String,
    },
    /// No line hashes to the expected head.
    #[error(
        "no line has that head: the journal was truncated or rewritten since the head was recorded"
    )]
    HeadMissing,
    /// The expected head is not a SHA-256 hash in hex.
    #[error("a head is 64 hexadecimal digits, as `verify` prints it")]
    HeadMalformed,
    /// The journal cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads lines into one buffer, so that memory does not grow with the journal.
struct LineReader<R> {
    reader: R,
    text: Vec<u8>,
    line_number: u64,
}

impl<R: BufRead> LineReader<R> {
    fn new(reader: R) -> Self {
        LineReader { reader, text: Vec::new(), line_number: 0 }
    }

    fn advance(&mut self) -> Result<bool, VerifyError> {
        self.text.clear();
        self.line_number += 1;
        let byte_count =
            (&mut self.reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.text)?;
        self.text.pop_if(|last| *last == b'\n');
        if byte_count as u64 > MAX_LINE_BYTES {
            Err(self.broken_chain_error("is too long"))
        } else {
            Ok(byte_count > 0)
        }
    }

    fn broken_chain_error(&self, reason: impl Into<String>) -> VerifyError {
        VerifyError::Broken { line: self.line_number, reason: reason.into() }
    }
}

/// Verifies the hash chain of `journal`, and that it contains a line whose hash is `head`.
///
/// # Errors
///
/// Returns a [`VerifyError`] for the first invalid line, a missing or malformed `head`, or a read
/// failure.
pub fn verify(journal: impl BufRead, head: Option<&str>) -> Result<Verified, VerifyError> {
    let matches_hash = |text: Option<&str>, hash: &[u8]| {
        let mut bytes = [0; 32];
        text.is_some_and(|text| hex::decode_to_slice(text, &mut bytes).is_ok() && bytes == hash)
    };
    if head.is_some_and(|head| hex::decode_to_slice(head, &mut [0; 32]).is_err()) {
        return Err(VerifyError::HeadMalformed);
    }
    let mut lines = LineReader::new(journal);
    let (mut last_complete, mut prev) = (ChainLink::default(), [0; 32]);
    let mut torn: Option<Sha256> = None;
    let mut has_head = head.is_none() || matches_hash(head, &prev);
    while lines.advance()? {
        let hash = line::hash_line(&lines.text);
        match line::parse_line(&lines.text).map_err(|reason| lines.broken_chain_error(reason))? {
            // Zeros at the start of the file are no evidence that it is a journal.
            ParsedLine::Torn if lines.line_number == 1 && lines.text[0] == 0 => {
                return Err(lines.broken_chain_error(line::NOT_A_JOURNAL_LINE));
            }
            ParsedLine::Torn => {
                torn = Some(torn.unwrap_or_default().chain_update(&lines.text).chain_update("\n"))
            }
            ParsedLine::Complete(header) => {
                if !matches_hash(Some(header.prev), &prev) {
                    return Err(lines.broken_chain_error(
                        "does not follow the line before: one was changed or removed",
                    ));
                }
                if header.seq != last_complete.seq {
                    return Err(lines.broken_chain_error(format!(
                        "has seq {}, not {}",
                        header.seq, last_complete.seq
                    )));
                }
                if let Some(torn) = torn.take()
                    && !(header.event == "journal.torn"
                        && matches_hash(header.after, &last_complete.prev)
                        && matches_hash(header.sha256, &torn.finalize()))
                {
                    return Err(
                        lines.broken_chain_error("does not account for the torn line before it")
                    );
                }
                last_complete = ChainLink { seq: last_complete.seq + 1, prev: hash };
                has_head |= matches_hash(head, &hash);
            }
        }
        prev = hash;
    }
    let verified = Verified {
        events: last_complete.seq,
        head: hex::encode(last_complete.prev),
        torn_tail: torn.is_some(),
    };
    has_head.then_some(verified).ok_or(VerifyError::HeadMissing)
}

/// One line of a journal. It displays as one line of plain text, and serializes as the line's
/// JSON object.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(transparent)]
pub struct Record(Map<String, Value>);

/// Iterates over the complete lines of `journal` until the first error. The chain is not verified.
pub fn records(journal: impl BufRead) -> impl Iterator<Item = Result<Record, VerifyError>> {
    let mut lines = LineReader::new(journal);
    let mut next = move || {
        while lines.advance()? {
            if let ParsedLine::Complete(_) =
                line::parse_line(&lines.text).map_err(|reason| lines.broken_chain_error(reason))?
            {
                let fields = serde_json::from_slice(&lines.text);
                return Ok(Some(Record(
                    fields.map_err(|_| lines.broken_chain_error(line::NOT_A_JOURNAL_LINE))?,
                )));
            }
        }
        Ok(None)
    };
    let mut failed = false;
    std::iter::from_fn(move || {
        let record = if failed { None } else { next().transpose() }?;
        failed = record.is_err();
        Some(record)
    })
}

impl Record {
    /// Returns the value of a string field, such as `event`, `run`, `judged` or `ino`.
    pub fn text(&self, field: &str) -> Option<&str> {
        self.0.get(field)?.as_str()
    }

    /// Returns the value of a field that is a non-negative integer, such as `seq` or `port`.
    pub fn integer(&self, field: &str) -> Option<u64> {
        self.0.get(field)?.as_u64()
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |field| printable(self.text(field).unwrap_or("?")).to_string();
        write!(f, "{} {:.8} {:<16}", text("time"), text("run"), text("event"))?;
        let common_fields = ["v", "seq", "prev", "time", "run", "event"];
        for (name, value) in
            self.0.iter().filter(|(name, _)| !common_fields.contains(&name.as_str()))
        {
            match value {
                Value::String(text) => write!(f, " {}={}", printable(name), quoted(text))?,
                other => write!(f, " {}={}", printable(name), printable(&other.to_string()))?,
            }
        }
        Ok(())
    }
}
