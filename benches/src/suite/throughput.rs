//! Measures jails started per second, with no idle time in which the stage pool could refill.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{SAMPLE_DELAY, format_grant_count};
use crate::jail::{JailSpec, LaunchMode, TRUE_PROGRAM, dispatch_true};
use crate::measure::{self, BenchmarkCase, Schedule};
use crate::peer::Peer::{Bwrap13, FloorMounts};
use crate::table::{Bound, ResultTable, Unit};
use crate::{Options, get_core_count};

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!(
        "\n## Throughput\n\n`{TRUE_PROGRAM}`, back to back. The ratios are of time per dispatch."
    );
    let window = Duration::from_millis(options.select_by_mode(200, 100));
    let schedule =
        Schedule { delay: SAMPLE_DELAY * 4, ..Schedule::with_rounds(options.select_by_mode(5, 2)) };
    let mut table = ResultTable::default();
    for grant_count in [10, 100] {
        let spec = JailSpec::create_and_enter(scratch, grant_count)?;
        for thread_count in [1, 2 * get_core_count()] {
            let mut cases = Vec::new();
            for mode in [LaunchMode::UNPOOLED, LaunchMode::Pooled] {
                let sandbox = mode.build_sandbox(&spec)?;
                cases.push(BenchmarkCase::new(mode.name(), move || {
                    measure_time_per_call(
                        window,
                        (0..thread_count).map(|_| || dispatch_true(&sandbox)),
                    )
                }));
            }
            for peer in [FloorMounts, Bwrap13] {
                let commands = (0..thread_count)
                    .filter_map(|_| peer.build_command(options, &spec).transpose());
                let mut commands = commands.collect::<Result<Vec<_>>>()?;
                if commands.is_empty() {
                    continue;
                }
                commands.iter_mut().for_each(|command| _ = command.args(["--", TRUE_PROGRAM]));
                let sample = move || {
                    measure_time_per_call(
                        window,
                        commands.iter_mut().map(|command| || measure::run_command(command)),
                    )
                };
                cases.push(BenchmarkCase::new(peer.name(), sample).mark_as_peer());
            }
            table.push(
                format!("{}, {thread_count} at a time", format_grant_count(grant_count)),
                schedule.run(cases)?,
            );
        }
    }
    table.print("median dispatches per second", Unit::PerSecond);
    let targets = table.print_target_header();
    targets.print_comparison(&LaunchMode::Pooled.name(), Bwrap13.name(), Bound::AtMost(0.5));
    targets.print_comparison(&LaunchMode::UNPOOLED.name(), Bwrap13.name(), Bound::Under(1.0));
    Ok(())
}

/// Calls each of `workers` repeatedly on its own thread for `window`, and returns the elapsed time
/// divided by the total call count.
fn measure_time_per_call<W>(window: Duration, workers: impl Iterator<Item = W>) -> Result<Duration>
where
    W: FnMut() -> Result<()> + Send,
{
    let start_time = Instant::now();
    let run_worker = |mut worker: W| -> Result<u32> {
        let mut call_count = 0;
        while call_count == 0 || start_time.elapsed() < window {
            worker()?;
            call_count += 1;
        }
        Ok(call_count)
    };
    let call_count = thread::scope(|scope| {
        let threads: Vec<_> =
            workers.map(|worker| scope.spawn(move || run_worker(worker))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker thread panicked"))
            .sum::<Result<u32>>()
    })?;
    Ok(start_time.elapsed() / call_count)
}
