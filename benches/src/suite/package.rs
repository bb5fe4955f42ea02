//! Measures a language package against the Rust library, its peers and the language's own file API.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use pinfold::Arm;

use super::SAMPLE_DELAY;
use crate::Options;
use crate::driver::{Driver, Language};
use crate::jail::{JailSpec, LaunchMode, TRUE_PROGRAM};
use crate::measure::{BenchmarkCase, Schedule, time_call};
use crate::table::{Bound, ResultTable, Unit};

/// Each peer's name, and the bound on the ratio of the package's time to the peer's.
fn list_peers(language: Language) -> &'static [(&'static str, Option<Bound>)] {
    match language {
        Language::Python => &[("nono", Some(Bound::AtMost(0.5))), ("sandlock", None)],
        Language::Node => &[("srt", Some(Bound::AtMost(0.5)))],
    }
}

pub fn run(options: &Options, scratch: &Path, language: Language) -> Result<()> {
    println!("\n## {}\n\n`{TRUE_PROGRAM}` with 1 grant and its output captured.", language.name());
    let spec = JailSpec::create_and_enter(scratch, 1)?;
    let driver = Driver::start(options, language)?;
    measure_dispatches(options, language, &spec, &driver)?;
    measure_reads(options, &driver)
}

fn measure_dispatches(
    options: &Options,
    language: Language,
    spec: &JailSpec,
    driver: &Driver,
) -> Result<()> {
    let time_budget = Duration::from_millis(options.select_by_mode(2000, 200));
    let schedule =
        Schedule { rounds: options.select_by_mode(200, 20), time_budget, delay: SAMPLE_DELAY };
    let arms = Arm::ALL.iter().map(|&arm| (arm.name(), LaunchMode::Library(Some(arm))));
    // Each peer has its own process. After a peer's fork, the next call in the same process would
    // take a page fault for each page that it writes.
    let peer_drivers = list_peers(language).iter().map(|_| Driver::start(options, language));
    let peer_drivers = peer_drivers.collect::<Result<Vec<_>>>()?;
    let mut table = ResultTable::default();
    for (name, mode) in arms.chain([("spares", LaunchMode::Pooled)]) {
        let sandbox = mode.build_sandbox(spec)?.helper(&driver.stage);
        let dispatch = || {
            let status = sandbox.command(TRUE_PROGRAM).output()?.status;
            ensure!(status.success(), "{TRUE_PROGRAM} exited with {status:?}");
            Ok(())
        };
        let mut cases = vec![
            BenchmarkCase::new("Rust", || time_call(dispatch)),
            driver.build_case(language.name(), format!("dispatch {name}")),
        ];
        for ((peer, _), peer_driver) in list_peers(language).iter().zip(&peer_drivers) {
            cases.push(peer_driver.build_case(peer, format!("peer {peer}")).mark_as_peer());
        }
        table.push(format!("`{name}`"), schedule.run(cases)?);
    }
    table.print("median ms", Unit::Milliseconds);
    let targets = table.print_target_header();
    targets.print_comparison(language.name(), "Rust", Bound::AtMost(1.15));
    for (peer, bound) in list_peers(language) {
        bound.inspect(|&bound| targets.print_comparison(language.name(), peer, bound));
    }
    Ok(())
}

fn measure_reads(options: &Options, driver: &Driver) -> Result<()> {
    let mut table = ResultTable::default();
    for (heading, size, repeated_text) in [
        ("1 KiB", 1 << 10, "x"),
        ("1 MiB", 1 << 20, "x"),
        ("1 MiB, not ASCII", 1 << 20, "café, 世界. "),
    ] {
        let file = format!("src/module/{size}.txt");
        fs::create_dir_all("src/module")?;
        fs::write(&file, repeated_text.repeat(size / repeated_text.len()))?;
        let cases = vec![
            driver.build_case("plain read", format!("plain-read {file}")),
            driver.build_case("guarded read", format!("guarded-read {file}")),
        ];
        table.push(heading, Schedule::with_rounds(options.select_by_mode(21, 5)).run(cases)?);
    }
    table.print("median µs", Unit::Microseconds);
    table.print_target_header().print_comparison("guarded read", "plain read", Bound::AtMost(2.0));
    Ok(())
}
