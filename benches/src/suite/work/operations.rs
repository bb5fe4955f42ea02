//! Measures single file operations under the broker.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::jail::{JailSpec, interleave_flag};
use crate::measure::{BenchmarkCase, Schedule};
use crate::peer::Peer;
use crate::suite::guard::deny_sets::{MANY_DENIES, MANY_SYMLINKS, ONE_DENY, create_deny_sets};
use crate::table::{Bound, ResultTable, Unit, print_target};
use crate::{Options, probe};

const UNCONFINED: &str = "unconfined";
const LISTENER: &str = "floor listener";
const TWO_STEP_LISTENER: &str = "floor listener, separate response";
const TWO_PROCESSES: &str = "1 deny, 2 processes";
const FILE: &str = "src/module/file";

/// Runs in the working directory, which must be a git repository.
pub fn run(options: &Options) -> Result<()> {
    let project = env::current_dir()?;
    let deep_file = format!("{}file", "d/".repeat(100));
    for file in [FILE, &deep_file] {
        fs::create_dir_all(Path::new(file).with_file_name(""))?;
        (0..2).try_for_each(|index| fs::write(format!("{file}{index}"), ""))?;
    }
    let spec = JailSpec { read: vec![env::current_exe()?], write: vec![project.clone()] };
    measure_features(options, &spec, &deep_file)?;
    measure_opens(options, &spec, &project)
}

fn measure_opens(options: &Options, spec: &JailSpec, project: &Path) -> Result<()> {
    let deny_sets = create_deny_sets(project)?;
    let count = options.select_by_mode(10_000, 2000);
    let mut table = ResultTable::default();
    let absolute_path = project.join(FILE).display().to_string();
    for (heading, path) in [("absolute", &*absolute_path), ("relative", FILE)] {
        let build = |name, launcher, process_count| {
            build_case(name, launcher, "read", process_count, count, path)
        };
        let build_launcher = |denies: &[String]| {
            let mut launcher = spec.build_pinfold_command(options, None);
            launcher.args(interleave_flag("--deny", denies));
            launcher
        };
        let mut cases = vec![build(UNCONFINED, Command::new("/usr/bin/env"), 1)?];
        for (name, mode) in [(LISTENER, "listener"), (TWO_STEP_LISTENER, "two-step-listener")] {
            if let Some(floor) = Peer::FloorLandlock.find_executable(options) {
                let mut launcher = Command::new(floor);
                launcher.arg(mode);
                cases.push(build(name, launcher, 1)?.mark_as_peer());
            }
        }
        for (name, denies) in &deny_sets {
            cases.push(build(name, build_launcher(denies), 1)?);
        }
        cases.push(build(TWO_PROCESSES, build_launcher(&deny_sets[0].1), 2)?);
        table.push(heading, Schedule::with_rounds(options.select_by_mode(5, 1)).run(cases)?);
    }
    table.print("one open and close, median µs", Unit::Microseconds);
    let targets = table.print_target_header();
    for name in [LISTENER, TWO_STEP_LISTENER] {
        targets.print_comparison(ONE_DENY, name, Bound::AtMost(1.25));
    }
    for name in [MANY_DENIES, MANY_SYMLINKS] {
        targets.print_comparison(name, ONE_DENY, Bound::AtMost(1.2));
    }
    let speedups = table.compute_ratios(ONE_DENY, TWO_PROCESSES);
    print_target("opens per second, 2 processes ÷ 1", Bound::AtLeast(1.7), &speedups);
    Ok(())
}

fn measure_features(options: &Options, spec: &JailSpec, deep_file: &str) -> Result<()> {
    let count = options.select_by_mode(1000, 200);
    let mut table = ResultTable::default();
    for (heading, operation, path) in [
        ("open to read", "read", FILE),
        ("at depth 100", "read", deep_file),
        ("open to write", "write", FILE),
        ("create and unlink", "create", FILE),
    ] {
        let build = |name, launcher| build_case(name, launcher, operation, 1, count, path);
        let mut cases = vec![build(UNCONFINED, Command::new("/usr/bin/env"))?];
        for flags in [
            "--deny .env",
            "--profile git",
            "--checkpoint",
            "--arm landlock",
            "--arm landlock --no-emulation",
        ] {
            let mut launcher = spec.build_pinfold_command(options, None);
            launcher.args(flags.split(' '));
            cases.push(build(flags, launcher)?.with_name(format!("`{flags}`")));
        }
        table.push(heading, Schedule::with_rounds(options.select_by_mode(5, 1)).run(cases)?);
    }
    table.print("`--write .`, median µs", Unit::Microseconds);
    Ok(())
}

/// Builds a case that performs `operation` on `path` under `launcher`, `count` times per process.
fn build_case(
    name: &str,
    mut launcher: Command,
    operation: &str,
    process_count: u32,
    count: u32,
    path: &str,
) -> Result<BenchmarkCase<'static>> {
    let [process_count, count] = [process_count, count].map(|number| number.to_string());
    launcher.arg("--").args(probe::build_argv(&[
        "repeat-concurrently",
        &process_count,
        operation,
        &count,
        path,
    ])?);
    Ok(BenchmarkCase::new(name, move || Ok(probe::run_and_parse(&mut launcher)?.elapsed)))
}
