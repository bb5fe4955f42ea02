//! Measures the journal's overhead per dispatch, and whether the cost depends on its file size.

use std::fs;
use std::path::Path;

use anyhow::Result;
use pinfold::journal::{Event, Sink};
use pinfold::{Access, Journal};

use super::{build_latency_schedule, format_grant_count};
use crate::jail::{GRANT_COUNTS, JailSpec, LaunchMode, TRUE_PROGRAM, build_library_case};
use crate::measure::{BenchmarkCase, Schedule};
use crate::table::{
    Bound, ResultTable, Unit, format_number, format_thousands, print_header, print_row,
    print_target,
};
use crate::{Options, probe};

const RUN_ID: &str = "0123456789abcdef0123456789abcdef";

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!(
        "\n## Journal\n\n`{TRUE_PROGRAM}` as in the start suite, with and without an unsynced journal."
    );
    measure_dispatches(options, scratch)?;

    std::env::set_current_dir(scratch)?;
    let megabytes = options.select_by_mode(1000, 50);
    let large_journal = create_journal(megabytes)?;
    measure_appends(
        options,
        &large_journal,
        &format!("append to {} MB", format_thousands(megabytes)),
    )?;
    create_journal(1)?;
    measure_verify([1, megabytes])
}

fn measure_dispatches(options: &Options, scratch: &Path) -> Result<()> {
    let modes = [LaunchMode::Library(None), LaunchMode::UNPOOLED, LaunchMode::Pooled];
    let journaled_name = |mode: LaunchMode| format!("{}, journal", mode.name());
    let journal = Journal::open(scratch.join("runs.jsonl"))?.with_sync(false);
    let mut table = ResultTable::default();
    for grant_count in GRANT_COUNTS {
        let spec = JailSpec::create_and_enter(scratch, grant_count)?;
        let mut cases = Vec::new();
        for mode in modes {
            cases.push(mode.build_case(options, &spec)?);
            cases.push(build_library_case(
                journaled_name(mode),
                mode.build_sandbox(&spec)?.journal(journal.clone()),
            ));
        }
        table.push(format_grant_count(grant_count), build_latency_schedule(options).run(cases)?);
    }
    table.print("median ms", Unit::Milliseconds);
    let targets = table.print_target_header();
    for mode in modes {
        targets.print_comparison(&journaled_name(mode), &mode.name(), Bound::Under(1.1));
    }
    Ok(())
}

fn create_sample_event() -> Event {
    Event::Pinned { access: Access::Read, judged: "/srv/jobs/data".into(), dev: 2049, ino: 1 << 20 }
}

/// Returns the name, in the working directory, of the journal of size `megabytes`.
fn format_file_name(megabytes: usize) -> String {
    format!("{megabytes}.jsonl")
}

fn create_journal(megabytes: usize) -> Result<Journal> {
    let path = format_file_name(megabytes);
    let (journal, events) = (Journal::open(&path)?, vec![create_sample_event(); 1000]);
    while fs::metadata(&path)?.len() < megabytes as u64 * 1_000_000 {
        journal.record(RUN_ID, &events)?;
    }
    // Flush now, so that writeback does not overlap the timed appends.
    fs::File::open(&path)?.sync_all()?;
    Ok(journal)
}

fn measure_appends(options: &Options, large_journal: &Journal, name: &str) -> Result<()> {
    const EMPTY_JOURNAL_CASE: &str = "append to a new journal";
    let (empty_journal, events) = (create_journal(0)?, [create_sample_event()]);
    let cases = vec![
        BenchmarkCase::batched(EMPTY_JOURNAL_CASE, 50, || empty_journal.record(RUN_ID, &events)),
        BenchmarkCase::batched(name, 50, || large_journal.record(RUN_ID, &events)),
    ];
    let mut table = ResultTable::default();
    table.push("measured", Schedule::with_rounds(options.select_by_mode(101, 21)).run(cases)?);
    table.print("median µs", Unit::Microseconds);
    table.print_target_header().print_comparison(name, EMPTY_JOURNAL_CASE, Bound::EQUAL_COST);
    Ok(())
}

fn measure_verify(sizes: [usize; 2]) -> Result<()> {
    print_header(["verify, once", "MB per second", "peak MB"]);
    let mut peaks = Vec::new();
    for megabytes in sizes {
        let path = format_file_name(megabytes);
        let measurement = probe::run_unconfined(&["verify", &path])?;
        let speed = fs::metadata(&path)?.len() as f64 / 1e6 / measurement.elapsed.as_secs_f64();
        let cells = [format_number(speed), measurement.megabytes.map_or("–".into(), format_number)];
        print_row(&format!("{} MB", format_thousands(megabytes)), cells);
        peaks.push(measurement.megabytes);
    }
    print_header(["ratio", "target", "measured"]);
    let growth = peaks[1].zip(peaks[0]).map(|(large_peak, small_peak)| large_peak / small_peak);
    print_target("verify's peak memory, large journal ÷ small", Bound::EQUAL_COST, &[growth]);
    Ok(())
}
