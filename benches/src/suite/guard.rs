//! Measures the guard's overhead per open and per read, and the cost of freezing a large policy.

pub(super) mod deny_sets;

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use cap_std::fs::Dir;
use pinfold::{Guard, Policy};

use self::deny_sets::{MANY_DENIES, MANY_SYMLINKS, ONE_DENY};
use crate::jail::JailSpec;
use crate::measure::{BenchmarkCase, Schedule};
use crate::table::{Bound, ResultTable, Unit, print_header, print_target};
use crate::{Options, probe};

const RELATIVE_PATH: &str = "src/module/file.txt";

const PLAIN_OPEN: &str = "plain open";
const PLAIN_READ: &str = "plain read";
const ONE_GRANT: &str = "guard, 1 grant";
const MANY_GRANTS: &str = "guard, 10,000 grants";
const TEN_DENIES: &str = "guard, 1 grant and 10 denies";

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!(
        "\n## Guard\n\nOpening and closing `{RELATIVE_PATH}` in a grant, by its absolute path."
    );
    println!("cap-std starts from a handle on the grant. Half of the denied paths exist.");
    let (small_spec, large_spec) =
        (JailSpec::create_and_enter(scratch, 1)?, JailSpec::create_and_enter(scratch, 10_000)?);
    let root = &small_spec.write[0];
    let file = root.join(RELATIVE_PATH);
    fs::create_dir_all(file.with_file_name(""))?;
    File::create(&file)?;
    let denied: Vec<_> = (0..10).map(|index| root.join(format!("secret{index}"))).collect();
    denied.iter().step_by(2).try_for_each(|path| File::create(path).map(drop))?;

    let build_guard = |policy: Policy| Guard::new(&policy.freeze()?);
    let guards = [
        (ONE_GRANT, build_guard(small_spec.build_policy())?),
        (MANY_GRANTS, build_guard(large_spec.build_policy())?),
        (TEN_DENIES, build_guard(denied.iter().fold(small_spec.build_policy(), Policy::deny))?),
    ];
    let root_handle = Dir::open_ambient_dir(root, cap_std::ambient_authority())?;
    let mut cases = vec![
        BenchmarkCase::batched(PLAIN_OPEN, 1000, || File::open(&file)),
        BenchmarkCase::batched("cap-std", 1000, || root_handle.open(RELATIVE_PATH)),
    ];
    for (name, guard) in &guards {
        cases.push(BenchmarkCase::batched(name, 1000, || guard.open(&file)));
    }
    let mut table = ResultTable::default();
    table.push("measured", Schedule::with_rounds(options.select_by_mode(101, 11)).run(cases)?);
    table.print("median µs", Unit::Microseconds);

    let targets = table.print_target_header();
    targets.print_comparison(ONE_GRANT, PLAIN_OPEN, Bound::AtMost(2.0));
    targets.print_comparison(MANY_GRANTS, ONE_GRANT, Bound::EQUAL_COST);
    let relative_overhead = table.compute_overheads(TEN_DENIES, ONE_GRANT)[0]
        .zip(table.get_row(PLAIN_OPEN)[0])
        .map(|(overhead, open_time)| overhead / open_time);
    print_target("overhead of 10 denies ÷ plain open", Bound::AtMost(10.0), &[relative_overhead]);
    measure_reads(options, &small_spec, &file)?;
    measure_freeze(options)
}

fn measure_reads(options: &Options, spec: &JailSpec, file: &Path) -> Result<()> {
    fs::write(file, [b'x'; 1000])?;
    let mut guards = vec![(ONE_GRANT, Guard::new(&spec.freeze_grants()?)?)];
    for (name, denies) in deny_sets::create_deny_sets(&spec.write[0])? {
        let policy = denies.iter().fold(spec.build_policy(), Policy::deny);
        guards.push((name, Guard::new(&policy.freeze()?)?));
    }
    let mut cases = vec![BenchmarkCase::batched(PLAIN_READ, 1000, || fs::read(file))];
    for (name, guard) in &guards {
        cases.push(BenchmarkCase::batched(name, 1000, || guard.read(file)));
    }
    let mut table = ResultTable::default();
    table.push("reading 1 kB", Schedule::with_rounds(options.select_by_mode(101, 31)).run(cases)?);
    table.print("median µs", Unit::Microseconds);
    let targets = table.print_target_header();
    for name in [ONE_GRANT, ONE_DENY] {
        targets.print_comparison(name, PLAIN_READ, Bound::AtMost(2.0));
    }
    for name in [MANY_DENIES, MANY_SYMLINKS] {
        targets.print_comparison(name, ONE_DENY, Bound::AtMost(1.2));
    }
    Ok(())
}

fn measure_freeze(options: &Options) -> Result<()> {
    let measurements =
        (0..options.select_by_mode(5, 1)).map(|_| probe::run_unconfined(&["freeze", "100000"]));
    let mut measurements = measurements.collect::<Result<Vec<_>>>()?;
    measurements.sort_by_key(|measurement| measurement.elapsed);
    let median = &measurements[measurements.len() / 2];
    print_header(["freezing 100,000 grants", "target", "measured"]);
    print_target("median seconds", Bound::Under(1.0), &[Some(median.elapsed.as_secs_f64())]);
    print_target("peak MB of the process", Bound::Under(100.0), &[median.megabytes]);
    Ok(())
}
