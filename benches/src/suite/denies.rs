//! Measures the cost of denies: on an open outside the project, and on start-up in a large tree.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use pinfold::Arm;

use crate::jail::{JailSpec, build_command_case};
use crate::measure::{BenchmarkCase, Schedule, run_command, time_call};
use crate::table::{Bound, ResultTable, Unit, format_thousands};
use crate::{Options, probe};

const UNCONFINED: &str = "unconfined";
const FIND: &str = "`find`";
const ARMS: [Arm; 3] = [Arm::Bwrap, Arm::Native, Arm::Landlock];
const DENY_PATTERNS: [&str; 3] = ["**/.env*", "**/*.pem", "**/*.key"];

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!("\n## Denies");
    measure_opens(options, scratch)?;
    measure_start_up(options, scratch)
}

fn format_arm(arm: Arm) -> String {
    format!("pinfold, `{arm}`")
}

fn measure_opens(options: &Options, home: &Path) -> Result<()> {
    println!("\nOne open and close under `--read / --write . --deny ~/.ssh`.");
    for directory in [".ssh", "project"] {
        fs::create_dir(home.join(directory))?;
        fs::write(home.join(directory).join("file"), "dummy")?;
    }
    env::set_current_dir(home.join("project"))?;
    let spec = JailSpec { read: vec!["/".into()], write: vec![".".into()] };
    let mut table = ResultTable::default();
    for (heading, path) in [("in the project", "file"), ("outside it", "/etc/passwd")] {
        let count = options.select_by_mode("20000", "2000");
        let argv = probe::build_argv(&["repeat", "read", count, path])?;
        let build_case = |name: String, mut command: Command| {
            command.env("HOME", home).args(&argv);
            BenchmarkCase::new(name, move || Ok(probe::run_and_parse(&mut command)?.elapsed))
        };
        let mut cases = vec![build_case(UNCONFINED.into(), Command::new("/usr/bin/env"))];
        for arm in ARMS {
            let mut command = spec.build_pinfold_command(options, Some(arm));
            command.args(["--deny", "~/.ssh", "--"]);
            cases.push(build_case(format_arm(arm), command));
        }
        table.push(heading, Schedule::with_rounds(options.select_by_mode(15, 3)).run(cases)?);
    }
    table.print("median µs", Unit::Microseconds);
    let targets = table.print_target_header();
    for arm in ARMS {
        targets.print_comparison(&format_arm(arm), UNCONFINED, Bound::AtMost(1.5));
    }
    Ok(())
}

fn measure_start_up(options: &Options, scratch: &Path) -> Result<()> {
    let file_count = options.select_by_mode(100_000, 10_000);
    println!(
        "\nStart-up with `--write . --profile git` and denies of {}, in {} files.",
        DENY_PATTERNS.map(|pattern| format!("`{pattern}`")).join(", "),
        format_thousands(file_count)
    );
    let spec = JailSpec { read: Vec::new(), write: vec![".".into()] };
    let mut table = ResultTable::default();
    for files_per_directory in [10, 100] {
        let project = scratch.join(format!("tree{files_per_directory}"));
        create_and_enter_repository(&project, file_count, files_per_directory)?;
        let mut find = Command::new("find");
        let mut cases =
            vec![BenchmarkCase::new(FIND, move || time_call(|| run_command(&mut find)))];
        for arm in ARMS {
            let mut command = spec.build_pinfold_command(options, Some(arm));
            command.arg("--profile=git").args(DENY_PATTERNS.map(|deny| format!("--deny={deny}")));
            cases.push(build_command_case(format_arm(arm), command));
        }
        let medians = Schedule::with_rounds(options.select_by_mode(15, 3)).run(cases)?;
        table.push(format!("{files_per_directory} in a directory"), medians);
    }
    table.print("median ms", Unit::Milliseconds);
    let targets = table.print_target_header();
    for arm in ARMS {
        targets.print_comparison(&format_arm(arm), FIND, Bound::AtMost(1.0));
    }
    Ok(())
}

/// Creates a git repository with `file_count` untracked files, and one match for each deny pattern.
fn create_and_enter_repository(
    project: &Path,
    file_count: usize,
    files_per_directory: usize,
) -> Result<()> {
    for directory_index in 0..file_count / files_per_directory {
        let directory =
            project.join(format!("package{}/src/module{directory_index}", directory_index / 50));
        fs::create_dir_all(&directory)?;
        for index in 0..files_per_directory {
            fs::write(directory.join(format!("Source{index}.rs")), "")?;
        }
    }
    env::set_current_dir(project)?;
    for path in [".env", "package0/server.pem", "package1/src/server.key"] {
        fs::write(path, "dummy")?;
    }
    run_command(Command::new("git").args(["init", "-q"]))
}
