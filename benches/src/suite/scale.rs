//! Times each feature through each interface, on an input and on one ten times as large.

mod operation;
mod workloads;

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

use self::workloads::{WORKLOADS, Workload};
use crate::Options;
use crate::driver::{Driver, Language};
use crate::measure::{BenchmarkCase, Schedule, run_command, time_call};
use crate::table::{Bound, ResultTable, Unit, format_thousands, print_header, print_row};

const SIZE_FACTOR: usize = 10;
/// Linear growth, with a tolerance for noise and for inputs that exceed the CPU's caches.
const MAX_GROWTH: Bound = Bound::AtMost(15.0);
const COMMAND: &str = "command";
const RUST: &str = "Rust";
const LANGUAGES: [Language; 2] = [Language::Python, Language::Node];

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!("\n## Scale\n\nMedian ms from reading the policy file to the end of the operation.");
    println!(
        "The growth is the largest ratio of the two sizes' times; its target is {MAX_GROWTH}."
    );
    println!("An operation that takes over half a second is timed once.");
    let interfaces = [[COMMAND, RUST], LANGUAGES.map(Language::name)].concat();
    print_header(["workload", "size"].into_iter().chain(interfaces.clone()).chain(["growth"]));
    for workload in WORKLOADS {
        let small_size = options.select_by_mode(workload.size, workload.size.div_ceil(10));
        let sizes = [small_size, small_size * SIZE_FACTOR];
        let mut table = ResultTable::default();
        for size in sizes {
            measure_workload(options, scratch, workload, size, &mut table)
                .with_context(|| format!("{} at size {size}", workload.name))?;
        }
        let rows = Vec::from_iter(interfaces.iter().map(|interface| table.get_row(interface)));
        let growth = rows.iter().filter_map(|row| Some(row[1]? / row[0]?)).fold(0.0, f64::max);
        let time_cells = rows.iter().map(|row| match row[..] {
            [Some(small), Some(large)] => {
                [small, large].map(|time| Unit::Milliseconds.format_seconds(time)).join("; ")
            }
            _ => String::new(),
        });
        let cells = [sizes.map(format_thousands).join("; ")].into_iter().chain(time_cells);
        print_row(workload.name, cells.chain([MAX_GROWTH.format_result(growth)]));
    }
    Ok(())
}

/// Creates the workload's files, and adds a column for them to `table`.
fn measure_workload(
    options: &Options,
    scratch: &Path,
    workload: &Workload,
    size: usize,
    table: &mut ResultTable,
) -> Result<()> {
    let directory = scratch.join("workload");
    fs::create_dir_all(directory.join("project"))?;
    env::set_current_dir(directory.join("project"))?;
    fs::write(operation::SCRIPT_FILE, workload.script)?;
    fs::write(operation::POLICY_FILE, (workload.create_input)(size)?)?;

    let operation = workload.operation;
    let languages = LANGUAGES.into_iter().filter(|language| {
        operation.get_driver_request().is_some() && language.get_directory(options).is_some()
    });
    let drivers = languages.map(|language| Ok((language, Driver::start(options, language)?)));
    let drivers = drivers.collect::<Result<Vec<_>>>()?;
    let mut cases = vec![
        BenchmarkCase::new(COMMAND, || time_call(|| operation.perform_with_command(options))),
        BenchmarkCase::new(RUST, || time_call(|| operation.perform_with_library())),
    ];
    cases.extend(drivers.iter().filter_map(|(language, driver)| {
        Some(driver.build_case(language.name(), operation.get_driver_request()?.into()))
    }));
    let rounds = options.select_by_mode(9, 1);
    let schedule =
        Schedule { time_budget: Duration::from_secs(1), ..Schedule::with_rounds(rounds) };
    table.push(size.to_string(), schedule.run(cases)?);

    env::set_current_dir(scratch)?;
    // `fs::remove_dir_all` needs a descriptor for each level.
    run_command(Command::new("rm").arg("-rf").arg(directory))
}
