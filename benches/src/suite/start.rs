//! Measures jail start-up latency.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pinfold::Arm;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{SAMPLE_DELAY, build_latency_schedule, format_grant_count};
use crate::jail::{GRANT_COUNTS, JailSpec, LaunchMode, TRUE_PROGRAM, build_command_case};
use crate::measure::{self, BenchmarkCase, time_call};
use crate::peer::Peer::{self, *};
use crate::table::Bound::{AtMost, Under};
use crate::table::{ResultTable, Unit};
use crate::{Options, chart};

const CLI_DEFAULT: LaunchMode = LaunchMode::Command(None);
const CLI_BWRAP: LaunchMode = LaunchMode::Command(Some(Arm::Bwrap));
const CLI_NATIVE: LaunchMode = LaunchMode::Command(Some(Arm::Native));
const CLI_LANDLOCK: LaunchMode = LaunchMode::Command(Some(Arm::Landlock));
const LIBRARY_BWRAP: LaunchMode = LaunchMode::Library(Some(Arm::Bwrap));

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!(
        "\n## Start\n\n`{TRUE_PROGRAM}` with directory grants, half of them writable, and no network."
    );
    println!("Cases are interleaved, with a delay of {SAMPLE_DELAY:?} before each run.");
    let mut table = ResultTable::default();
    for grant_count in GRANT_COUNTS {
        let spec = JailSpec::create_and_enter(scratch, grant_count)?;
        table.push(
            format_grant_count(grant_count),
            build_latency_schedule(options).run(build_cases(options, &spec)?)?,
        );
    }
    table.print("median ms", Unit::Milliseconds);
    print_targets(&table);
    if let Some(path) = &options.chart {
        let pinfold_cases =
            [LaunchMode::Pooled, LaunchMode::UNPOOLED, CLI_LANDLOCK, CLI_NATIVE, CLI_DEFAULT]
                .map(LaunchMode::name);
        let peer_cases = [Landrun, Sandlock, Bwrap13, SystemBwrap, Nono, Codex].map(Peer::name);
        fs::write(path, chart::render_svg(&table, &pinfold_cases, &peer_cases)?)?;
    }

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..limit })?;
    measure_grant_scaling(options, scratch)?;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

fn build_cases(options: &Options, spec: &JailSpec) -> Result<Vec<BenchmarkCase<'static>>> {
    let has_bwrap = SystemBwrap.find_executable(options).is_some();
    let arms = [None, Some(Arm::Bwrap), Some(Arm::Native), Some(Arm::Landlock)];
    let arms = arms.into_iter().filter(|arm| has_bwrap || *arm != Some(Arm::Bwrap));
    let modes = arms
        .clone()
        .map(LaunchMode::Library)
        .chain([LaunchMode::Pooled])
        .chain(arms.map(LaunchMode::Command));

    let mut unconfined = Command::new(TRUE_PROGRAM);
    let mut cases = vec![BenchmarkCase::new("no sandbox", move || {
        time_call(|| measure::run_command(&mut unconfined))
    })];
    for mode in modes {
        cases.push(mode.build_case(options, spec)?);
    }
    for peer in Peer::ALL {
        cases.extend(
            peer.build_command(options, spec)?
                .map(|launcher| build_command_case(peer.name(), launcher).mark_as_peer()),
        );
    }
    Ok(cases)
}

fn print_targets(table: &ResultTable) {
    let targets = table.print_target_header();
    for (mode, peer, bound) in [
        (LaunchMode::Pooled, Bwrap13, AtMost(0.33)),
        (LaunchMode::UNPOOLED, Bwrap13, Under(1.0)),
        (CLI_NATIVE, Bwrap13, Under(1.0)),
        (CLI_NATIVE, SystemBwrap, Under(1.0)),
        (CLI_NATIVE, FloorMounts, AtMost(1.3)),
        (LIBRARY_BWRAP, SystemBwrap, AtMost(1.5)),
        (CLI_BWRAP, SystemBwrap, AtMost(1.5)),
        (CLI_LANDLOCK, Landrun, Under(1.0)),
        (CLI_LANDLOCK, Sandlock, AtMost(0.5)),
        (CLI_DEFAULT, SystemBwrap, Under(1.0)),
        (CLI_DEFAULT, Codex, AtMost(0.25)),
        (CLI_DEFAULT, Nono, AtMost(0.25)),
    ] {
        targets.print_comparison(&mode.name(), peer.name(), bound);
    }
    for (default, native) in
        [(LaunchMode::Library(None), LaunchMode::UNPOOLED), (CLI_DEFAULT, CLI_NATIVE)]
    {
        targets.print_comparison(&default.name(), &native.name(), AtMost(2.0));
    }
}

fn measure_grant_scaling(options: &Options, scratch: &Path) -> Result<()> {
    println!("\nWith a soft limit of 1,024 open files. A linear cost gives a ratio of 10.");
    let format_name = |mode: LaunchMode, grant_count| {
        format!("{}, {}", mode.name(), format_grant_count(grant_count))
    };
    let mut cases = Vec::new();
    for grant_count in [1000, 10_000] {
        let spec = JailSpec::create_and_enter(scratch, grant_count)?;
        for mode in [LaunchMode::UNPOOLED, CLI_NATIVE] {
            cases.push(mode.build_case(options, &spec)?.with_name(format_name(mode, grant_count)));
        }
    }
    let mut table = ResultTable::default();
    table.push("measured", build_latency_schedule(options).run(cases)?);
    table.print("median ms", Unit::Milliseconds);
    let targets = table.print_target_header();
    for mode in [LaunchMode::UNPOOLED, CLI_NATIVE] {
        targets.print_comparison(
            &format_name(mode, 10_000),
            &format_name(mode, 1000),
            AtMost(12.5),
        );
    }
    Ok(())
}
