//! Checks that a valid journal still verifies after an append, and that the records of any journal
//! are displayed without control characters.
#![no_main]

use std::sync::LazyLock;

use pinfold::Journal;
use pinfold::journal::{Event, Sink, records, verify};
use tempfile::NamedTempFile;

static JOURNAL_FILE: LazyLock<NamedTempFile> =
    LazyLock::new(|| NamedTempFile::new_in("/dev/shm").unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let displayed: Vec<_> = records(bytes).flatten().map(|record| record.to_string()).collect();
    assert!(!displayed.concat().contains(char::is_control));

    std::fs::write(JOURNAL_FILE.path(), bytes).unwrap();
    let event = Event::Refused { reason: String::from_utf8_lossy(bytes).into() };
    let append_result = Journal::open(JOURNAL_FILE.path()).unwrap().record("run", &[event]);
    let after = std::fs::read(JOURNAL_FILE.path()).unwrap();
    assert!(if append_result.is_ok() { after.starts_with(bytes) } else { after == bytes });

    if let Ok(before) = verify(bytes, None) {
        // `verify` skips fields that the hash chain does not use, such as an out-of-range number.
        assert!(
            displayed.len() as u64 == before.events || records(bytes).any(|record| record.is_err())
        );
        append_result.unwrap();
        let after = verify(&after[..], Some(&before.head)).unwrap();
        assert_eq!(after.events, before.events + 1 + u64::from(before.torn_tail));
    }
});
