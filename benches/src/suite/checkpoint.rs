//! What a checkpoint costs: at start-up, in a build, and for small and large changes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};

use super::work::copy_lua;
use crate::jail::{JailSpec, TRUE_PROGRAM};
use crate::measure::{BenchmarkCase, Schedule, run_command, time_call};
use crate::peer::Peer::{Nono, Sandlock};
use crate::table::{
    Bound, ResultTable, Unit, format_number, format_thousands, print_header, print_row,
    print_target,
};
use crate::{Options, get_core_count, probe};

const PLAIN: &str = "pinfold";
const CHECKPOINT: &str = "pinfold --checkpoint";
const FILES_PER_DIRECTORY: usize = 100;
const CONTENTS: &str = "original\n";

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!(
        "\n## Checkpoints\n\nEach command has `--write .`. nono takes snapshots with `--rollback`."
    );
    println!("sandlock uses its copy-on-write `--workdir`, and can only discard a run as it ends.");
    let [small, medium, large] =
        options.select_by_mode([1000, 100_000, 300_000], [100, 1000, 3000]);
    let schedule = |rounds| Schedule {
        time_budget: Duration::from_secs(options.select_by_mode(15, 1)),
        ..Schedule::with_rounds(options.select_by_mode(rounds, 1))
    };
    let tree = scratch.join("tree");
    measure_removal(options, &tree, [medium / 10, medium])?;

    let mut start_table = ResultTable::default();
    for file_count in [small, medium, large] {
        enter_tree(&tree, file_count)?;
        if file_count == medium {
            measure_small_change(options, file_count, &schedule(9))?;
            continue;
        }
        let cases =
            build_cases(options, &[TRUE_PROGRAM], |command| time_call(|| run_command(command)))?;
        start_table.push(
            format!("start-up, {} files", format_thousands(file_count)),
            schedule(31).run(cases)?,
        );
    }
    start_table.print("median ms", Unit::Milliseconds);
    print_header(["ratio", "target", "measured"]);
    let start_times = start_table.get_row(CHECKPOINT);
    let growth = start_times[1].zip(start_times[0]).map(|(large, small)| large / small);
    print_target("start-up, large tree ÷ small", Bound::EQUAL_COST, &[growth]);

    enter_tree(&scratch.join("lua"), 0)?;
    copy_lua(&options.lua)?;
    let cases = build_cases(options, &["make", &format!("-j{}", get_core_count())], |command| {
        run_command(Command::new("make").arg("clean"))?;
        let duration = time_call(|| run_command(command))?;
        ensure!(fs::exists("program")?, "make did not build the program");
        Ok(duration)
    })?;
    let mut build_table = ResultTable::default();
    let build_schedule =
        Schedule { time_budget: Duration::from_secs(options.select_by_mode(25, 1)), ..schedule(7) };
    build_table.push("build of Lua", build_schedule.run(cases)?);
    build_table.print("median ms", Unit::Milliseconds);
    build_table.print_target_header().print_comparison(CHECKPOINT, PLAIN, Bound::AtMost(1.1));
    Ok(())
}

fn get_file_path(index: usize) -> PathBuf {
    format!("d{}/f{}", index / FILES_PER_DIRECTORY, index % FILES_PER_DIRECTORY).into()
}

/// Makes `directory` the current directory, with exactly `file_count` files.
fn enter_tree(directory: &Path, file_count: usize) -> Result<()> {
    fs::create_dir_all(directory)?;
    env::set_current_dir(directory)?;
    let existing_count = fs::read_dir(".")?.count() * FILES_PER_DIRECTORY;
    for index in (file_count..existing_count).step_by(FILES_PER_DIRECTORY) {
        fs::remove_dir_all(get_file_path(index).with_file_name(""))?;
    }
    for path in (existing_count..file_count).map(get_file_path) {
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, CONTENTS)?;
    }
    // Otherwise the first sync to be timed would write the tree.
    Ok(rustix::fs::syncfs(fs::File::open(".")?)?)
}

fn get_current_jail() -> Result<JailSpec> {
    Ok(JailSpec { read: Vec::new(), write: vec![env::current_dir()?] })
}

fn get_state_home() -> PathBuf {
    env::home_dir().unwrap_or_default().join(".local/state")
}

/// Keeps one sample's checkpoints from slowing the next.
fn clear_stores() {
    for store in ["pinfold", "nono/rollbacks"] {
        let _ = fs::remove_dir_all(get_state_home().join(store));
    }
}

fn build_recording_run(options: &Options, argv: &[&str]) -> Result<Command> {
    let mut command = get_current_jail()?.build_pinfold_command(options, None);
    command.args(["--checkpoint", "--"]).args(argv);
    Ok(command)
}

fn build_nono_run(options: &Options, argv: &[&str]) -> Result<Option<Command>> {
    let mut command = Nono.build_command(options, &get_current_jail()?)?;
    if let Some(nono) = &mut command {
        // Its baseline lacks the compiler's headers.
        nono.args(["--read", "/usr"]);
        nono.args(["--rollback", "--no-rollback-prompt", "--"]).args(argv);
    }
    Ok(command)
}

/// `action` is `commit` or `abort`.
fn build_sandlock_run(options: &Options, action: &str, argv: &[&str]) -> Result<Option<Command>> {
    let mut command = Sandlock.build_command(options, &get_current_jail()?)?;
    if let Some(sandlock) = &mut command {
        sandlock
            .arg("--workdir")
            .arg(env::current_dir()?)
            .args(["--on-exit", action, "--"])
            .args(argv);
    }
    Ok(command)
}

/// `argv` in the current directory, with no checkpoint and with each tool's.
fn build_cases(
    options: &Options,
    argv: &[&str],
    sample: fn(&mut Command) -> Result<Duration>,
) -> Result<Vec<BenchmarkCase<'static>>> {
    // The compiler's temporary files go to a directory that every tool grants.
    let tmpdir = format!("TMPDIR={}", env::current_dir()?.display());
    let argv = &[&["/usr/bin/env", &tmpdir], argv].concat();
    let create_case = |name: &str, mut command: Command| {
        BenchmarkCase::new(name, move || sample(&mut command).inspect(|_| clear_stores()))
    };
    let mut plain = get_current_jail()?.build_pinfold_command(options, None);
    plain.arg("--").args(argv);
    let mut cases = vec![
        create_case(PLAIN, plain),
        create_case(CHECKPOINT, build_recording_run(options, argv)?),
    ];
    let peers = [
        (Nono, build_nono_run(options, argv)?),
        (Sandlock, build_sandlock_run(options, "commit", argv)?),
    ];
    cases.extend(
        peers
            .into_iter()
            .filter_map(|(peer, command)| Some(create_case(peer.name(), command?).mark_as_peer())),
    );
    Ok(cases)
}

/// Edits 100 files, and undoes that.
fn measure_small_change(options: &Options, file_count: usize, schedule: &Schedule) -> Result<()> {
    let paths: Vec<_> = (0..file_count).step_by(file_count / 100).map(get_file_path).collect();
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let argv =
        ["/bin/sh", "-ec", &format!("for file in {}; do echo edit >>$file; done", names.join(" "))];
    let create_case = |name: &str, mut run: Command, undo: Box<dyn Fn() -> Result<()>>| {
        let paths = &paths;
        BenchmarkCase::new(name, move || {
            let duration = time_call(|| run_command(&mut run).and_then(|()| undo()))?;
            for path in paths {
                ensure!(
                    fs::read_to_string(path)? == CONTENTS,
                    "{} was not restored",
                    path.display()
                );
            }
            clear_stores();
            Ok(duration)
        })
    };
    let pinfold = options.pinfold.clone();
    let roll_back = move || run_command(Command::new(&pinfold).arg("rollback"));
    let mut cases =
        vec![create_case(CHECKPOINT, build_recording_run(options, &argv)?, Box::new(roll_back))];
    if let Some(run) = build_nono_run(options, &argv)? {
        let nono = run.get_program().to_owned();
        let restore = move || {
            let session = fs::read_dir(get_state_home().join("nono/rollbacks"))?.next();
            let session = session.context("nono recorded no session")??.file_name();
            let mut command = Command::new(&nono);
            command.env("NONO_NO_UPDATE_CHECK", "1").args(["rollback", "restore", "--snapshot=0"]);
            run_command(command.arg(session))
        };
        cases.push(create_case(Nono.name(), run, Box::new(restore)).mark_as_peer());
    }
    if let Some(run) = build_sandlock_run(options, "abort", &argv)? {
        cases.push(create_case(Sandlock.name(), run, Box::new(|| Ok(()))).mark_as_peer());
    }
    let mut table = ResultTable::default();
    table.push(
        format!("edit 100 of {} files and undo it", format_thousands(file_count)),
        schedule.run(cases)?,
    );
    table.print("median ms", Unit::Milliseconds);
    table.print_target_header().print_comparison(CHECKPOINT, Nono.name(), Bound::AtMost(0.1));
    Ok(())
}

/// Removes every file, and restores them.
fn measure_removal(options: &Options, tree: &Path, file_counts: [usize; 2]) -> Result<()> {
    print_header([
        "remove all and restore, once",
        "run s",
        "run peak MB",
        "rollback s",
        "rollback peak MB",
    ]);
    let mut costs_per_file = Vec::new();
    for file_count in file_counts {
        enter_tree(tree, file_count)?;
        let mut rollback = Command::new(&options.pinfold);
        rollback.arg("rollback");
        let mut costs = Vec::new();
        for (command, expected_count) in
            [(build_recording_run(options, &["sh", "-c", "rm -r ./*"])?, 0), (rollback, file_count)]
        {
            let mut wrapper = Command::new(env::current_exe()?);
            wrapper
                .args([probe::FLAG, "child"])
                .arg(command.get_program())
                .args(command.get_args());
            let measurement = probe::run_and_parse(&mut wrapper)?;
            let existing_count =
                (0..file_count).filter(|&index| get_file_path(index).exists()).count();
            ensure!(existing_count == expected_count, "{command:?} left {existing_count} files");
            costs.extend([
                measurement.elapsed.as_secs_f64(),
                measurement.megabytes.context("no peak memory")?,
            ]);
        }
        clear_stores();
        print_row(
            &format!("{} files", format_thousands(file_count)),
            costs.iter().copied().map(format_number),
        );
        costs_per_file.push(costs.iter().map(|cost| cost / file_count as f64).collect::<Vec<_>>());
    }
    print_header(["ratio", "target", "run time", "run memory", "rollback time", "rollback memory"]);
    let growth =
        costs_per_file[1].iter().zip(&costs_per_file[0]).map(|(large, small)| Some(large / small));
    print_target("cost for each file, many ÷ few", Bound::AtMost(1.5), &growth.collect::<Vec<_>>());
    Ok(())
}

/// The probe that runs `argv`. Prints its seconds, and its peak memory in KiB.
pub fn measure_child(argv: &[&str]) -> Result<()> {
    let duration = time_call(|| run_command(Command::new(argv[0]).args(&argv[1..])))?;
    println!("{} {}", duration.as_secs_f64(), getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss());
    Ok(())
}
