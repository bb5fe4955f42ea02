//! The journal's hash chain: verification, tampering and crash recovery.

use std::assert_matches;
use std::fs;

use pinfold::Journal;
use pinfold::journal::{Event, Sink, VerifyError, records, verify};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::{Scratch, append_test_event, assert_contains};

fn hash_line(line: &str) -> String {
    hex::encode(Sha256::digest(line))
}

fn write_four_lines(scratch: &Scratch) -> Vec<String> {
    let journal = Journal::open(scratch.path("journal")).unwrap();
    ["a", "b", "c", "d"].iter().for_each(|reason| append_test_event(&journal, reason).unwrap());
    scratch.read("journal").lines().map(Into::into).collect()
}

#[test]
fn each_line_has_its_sequence_number_and_the_hash_of_the_previous_line() {
    let lines = write_four_lines(&Scratch::new());
    let mut prev = "0".repeat(64);
    for (seq, line) in lines.iter().enumerate() {
        let fields: Value = serde_json::from_str(line).unwrap();
        assert_eq!([&fields["v"], &fields["seq"]], [1, seq]);
        assert_eq!(
            [&fields["prev"], &fields["run"], &fields["event"]],
            [&prev, "test", "run.refused"]
        );
        humantime::parse_rfc3339(fields["time"].as_str().unwrap()).unwrap();
        prev = hash_line(line);
    }
    let verified = verify(lines.join("\n").as_bytes(), None).unwrap();
    assert_eq!((verified.events, verified.head, verified.torn_tail), (4, prev, false));
}

#[test]
fn tampering_is_reported_at_the_first_line_that_breaks_the_chain() {
    let lines = write_four_lines(&Scratch::new());
    let [a, b, c, d] = [0, 1, 2, 3].map(|index| lines[index].as_str());
    let changed = b.replace(r#""b""#, r#""x""#);
    let renumbered = d.replace(r#""seq":3"#, r#""seq":4"#);
    let as_array = format!(r#"[1,1,"{}","exec",null,null]"#, hash_line(a));
    let cases: [(&[&str], u64); 9] = [
        (&[a, &changed, c, d], 3),
        (&[b, c, d], 1),
        (&[a, c, d], 2),
        (&[a, c, b, d], 2),
        (&[a, b, b, c], 3),
        (&[a, "", b], 2),
        (&[a, &b[..20], c], 3),
        (&[a, b, c, &renumbered], 4),
        (&[a, &as_array], 2),
    ];
    for (lines, expected_line) in cases {
        let error = verify(lines.join("\n").as_bytes(), None).unwrap_err();
        assert!(
            matches!(error, VerifyError::Broken { line, .. } if line == expected_line),
            "{error} in {lines:#?}"
        );
    }
}

#[test]
fn a_saved_head_detects_truncation_and_rewriting_but_allows_appends() {
    let lines = write_four_lines(&Scratch::new());
    let head = hash_line(&lines[2]);
    let verify_with_head = |text: String, head: &str| verify(text.as_bytes(), Some(head));
    verify_with_head(lines.join("\n"), &head).unwrap();
    for text in
        [lines[..2].join("\n"), lines[..3].join("\n").replace(r#""c""#, r#""x""#), String::new()]
    {
        verify(text.as_bytes(), None).unwrap();
        assert_matches!(verify_with_head(text, &head), Err(VerifyError::HeadMissing));
    }
    assert_matches!(
        verify_with_head(lines.join("\n"), &head[..12]),
        Err(VerifyError::HeadMalformed)
    );
}

/// Appends an event to a journal with the contents `crashed`, and returns the names of all its
/// events.
fn recover_journal(scratch: &Scratch, crashed: &[u8]) -> Vec<String> {
    verify(crashed, None).unwrap();
    append_test_event(
        &Journal::open(scratch.write_file("crashed", crashed).path("crashed")).unwrap(),
        "after",
    )
    .unwrap();
    let bytes = fs::read(scratch.path("crashed")).unwrap();
    assert!(bytes.starts_with(crashed) && !verify(&bytes[..], None).unwrap().torn_tail);
    records(&bytes[..]).map(|record| record.unwrap().text("event").unwrap().into()).collect()
}

#[test]
fn a_line_torn_at_any_byte_is_recorded_and_the_chain_continues() {
    let scratch = Scratch::new();
    let error = Some("é\u{1b}\"\\😀".into());
    let exit = Event::Exit { code: Some(12), signal: None, timed_out: true, error };
    Journal::open(scratch.path("journal")).unwrap().record("run", &[exit.clone(), exit]).unwrap();
    let bytes = fs::read(scratch.path("journal")).unwrap();
    for length in 0..=bytes.len() {
        let lines: Vec<_> =
            bytes[..length].split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).collect();
        let get_event_name =
            |line: &&[u8]| if line.ends_with(b"}") { "exit" } else { "journal.torn" };
        let expected: Vec<_> = lines.iter().map(get_event_name).chain(["run.refused"]).collect();
        assert_eq!(recover_journal(&scratch, &bytes[..length]), expected, "truncated to {length}");
    }
}

#[test]
fn the_record_of_a_torn_line_can_itself_be_torn() {
    let scratch = Scratch::new();
    let first = write_four_lines(&scratch).join("\n")[..400].to_owned();
    recover_journal(&scratch, first.as_bytes());
    let bytes = fs::read(scratch.path("crashed")).unwrap();
    for length in first.len()..bytes.len() {
        assert!(
            recover_journal(&scratch, &bytes[..length]).contains(&"journal.torn".into()),
            "truncated to {length}"
        );
    }
}

#[test]
fn trailing_zero_bytes_are_treated_as_a_torn_line() {
    let scratch = Scratch::new();
    let lines = write_four_lines(&scratch);
    for intact_length in [0, 5, 100, lines[1].len()] {
        let crashed = format!("{}\n{}{}", lines[0], &lines[1][..intact_length], "\0".repeat(5000));
        assert_eq!(
            recover_journal(&scratch, crashed.as_bytes()),
            ["run.refused", "journal.torn", "run.refused"]
        );
    }
}

#[test]
fn a_file_of_zeros_or_with_an_invalid_last_line_is_rejected() {
    let mut line = write_four_lines(&Scratch::new()).remove(0).into_bytes();
    verify(&line[..], None).unwrap();
    *line.iter_mut().nth_back(2).unwrap() = 0xff;
    for bytes in [line, vec![0; 9]] {
        assert_contains(verify(&bytes[..], None).unwrap_err(), "line 1 is not a journal line");
    }
}

#[test]
fn lines_before_a_torn_line_are_still_verified() {
    let scratch = Scratch::new();
    let lines = write_four_lines(&scratch);
    recover_journal(&scratch, format!("{}\n{}", lines[0], &lines[1][..30]).as_bytes());
    let changed = scratch.read("crashed").replace(r#""a""#, r#""x""#);
    assert_contains(verify(changed.as_bytes(), None).unwrap_err(), "line 3 does not account");
}

#[test]
fn an_append_reads_only_the_last_line() {
    let scratch = Scratch::new();
    let last = write_four_lines(&scratch).remove(3);
    let file = fs::File::create(scratch.path("huge")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, format!("\n{last}\n").as_bytes(), 1 << 36)
        .unwrap();
    append_test_event(&Journal::open(scratch.path("huge")).unwrap(), "e").unwrap();
    let growth = file.metadata().unwrap().len() - (1 << 36);
    assert_eq!(growth as usize, 1 + 2 * (last.len() + 1));
}

#[test]
fn the_record_iterator_stops_at_the_first_error() {
    let directory = std::io::BufReader::new(fs::File::open("/").unwrap());
    assert!(matches!(
        records(directory).take(3).collect::<Vec<_>>()[..],
        [Err(VerifyError::Io(_))]
    ));
}
