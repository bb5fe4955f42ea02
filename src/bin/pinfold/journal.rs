//! `pinfold journal`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use pinfold::journal::{self, Record, VerifyError};
use pinfold::{Error, FailedAction, Result, printable};

use crate::args::{JournalAction, ShowArgs};
use crate::output::{check_stdout_write, os_error, print_diagnostic, print_stdout};
use crate::{EXIT_FAILED, EXIT_NEGATIVE, Outcome};

pub fn run_journal(action: JournalAction) -> Outcome {
    match action {
        JournalAction::Verify { file, head } => verify_journal(&file, head.as_deref()),
        JournalAction::Show(args) => show_journal(args),
    }
}

fn verify_journal(path: &Path, head: Option<&str>) -> Outcome {
    let verified = match journal::verify(open_journal(path)?, head) {
        Ok(verified) => verified,
        Err(error) => return report_verify_error(path, error),
    };
    if verified.torn_tail {
        print_diagnostic("the last line is torn, as by a crash; the next writer will record that");
    }
    print_stdout(format!(
        "the chain of {} events is valid\nhead {}\n",
        verified.events, verified.head
    ))?;
    Ok(0)
}

fn show_journal(ShowArgs { file: path, run, event: event_names, all }: ShowArgs) -> Outcome {
    let mut reader = open_journal(&path)?;
    let is_filtered = run.is_some() || !event_names.is_empty();
    let run_prefix = match run.as_deref() {
        Some("last") => find_last_run(&mut reader).map_err(|cause| read_error(&path, cause))?,
        _ => run.unwrap_or_default(),
    };
    let mut stdout = BufWriter::new(io::stdout().lock());
    let (mut fold, mut has_match, mut first_error) = (BaselineFold::default(), false, None);
    for record in journal::records(reader) {
        let record = match record {
            Ok(record) => record,
            Err(error) => {
                first_error = Some(error);
                break;
            }
        };
        let get_text = |field| record.text(field).unwrap_or_default();
        let folding = if all { Folding::Shown } else { fold.classify(&record) };
        if !get_text("run").starts_with(&run_prefix)
            || !is_selected_event(get_text("event"), &event_names)
        {
            continue;
        }
        has_match = true;
        check_stdout_write(match folding {
            Folding::Shown => writeln!(stdout, "{record}"),
            Folding::Summary { pin_count } => writeln!(
                stdout,
                "{} {:.8} fs.pinned        ({pin_count} paths of the baseline; --all lists them)",
                printable(get_text("time")),
                printable(get_text("run")).to_string(),
            ),
            Folding::Hidden => Ok(()),
        })?;
    }
    check_stdout_write(stdout.flush())?;
    match first_error {
        Some(error) => report_verify_error(&path, error),
        None if is_filtered && !has_match => {
            print_diagnostic(format_args!("no event in {} matches", printable(&path)));
            Ok(EXIT_NEGATIVE)
        }
        None => Ok(0),
    }
}

/// Returns the id of the last `run.begin`, and rewinds `reader`.
fn find_last_run(reader: &mut BufReader<File>) -> io::Result<String> {
    let records = journal::records(&mut *reader).flatten();
    let last = records.filter(|record| record.text("event") == Some("run.begin")).last();
    reader.rewind()?;
    Ok(last.as_ref().and_then(|record| record.text("run")).unwrap_or_default().into())
}

fn is_selected_event(event: &str, names: &[String]) -> bool {
    let group = event.split('.').next();
    names.is_empty() || names.iter().any(|name| name == event || Some(&**name) == group)
}

enum Folding {
    Shown,
    Summary { pin_count: u64 },
    Hidden,
}

/// Tracks the baseline's pins. A run appends its events from `run.begin` to `exec` in one write, so
/// no other run's are between them.
#[derive(Default)]
struct BaselineFold {
    pin_count: u64,
    seen_count: u64,
}

impl BaselineFold {
    fn classify(&mut self, record: &Record) -> Folding {
        match record.text("event") {
            Some("run.begin" | "exec") => {
                *self = BaselineFold {
                    pin_count: record.integer("baseline_pins").unwrap_or(0),
                    seen_count: 0,
                };
                Folding::Shown
            }
            Some("fs.pinned") if self.seen_count < self.pin_count => {
                self.seen_count += 1;
                match self.seen_count {
                    1 => Folding::Summary { pin_count: self.pin_count },
                    _ => Folding::Hidden,
                }
            }
            _ => Folding::Shown,
        }
    }
}

fn open_journal(path: &Path) -> Result<BufReader<File>> {
    let file = File::open(path).map_err(|cause| read_error(path, cause))?;
    Ok(BufReader::with_capacity(1 << 16, file))
}

fn read_error(path: &Path, cause: io::Error) -> Error {
    os_error(FailedAction::new("read the journal", path), cause)
}

fn report_verify_error(path: &Path, error: VerifyError) -> Outcome {
    match error {
        VerifyError::Io(cause) => Err(read_error(path, cause)),
        VerifyError::HeadMalformed => {
            print_diagnostic(error);
            Ok(EXIT_FAILED)
        }
        _ => {
            print_diagnostic(format_args!("{}: {error}", printable(path)));
            Ok(EXIT_NEGATIVE)
        }
    }
}
