//! The benchmark suites. Each prints its own tables.

pub mod checkpoint;
mod denies;
mod guard;
mod journal;
pub mod network;
mod package;
mod scale;
mod start;
mod throughput;
mod work;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::Options;
use crate::driver::Language;
use crate::measure::Schedule;
use crate::table::format_thousands;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Suite {
    Start,
    Throughput,
    Guard,
    Journal,
    Work,
    Denies,
    Checkpoint,
    Network,
    Node,
    Python,
    Scale,
}

impl Suite {
    pub fn run(self, options: &Options, scratch: &Path) -> Result<()> {
        match self {
            Suite::Start => start::run(options, scratch),
            Suite::Throughput => throughput::run(options, scratch),
            Suite::Guard => guard::run(options, scratch),
            Suite::Journal => journal::run(options, scratch),
            Suite::Work => work::run(options, scratch),
            Suite::Denies => denies::run(options, scratch),
            Suite::Checkpoint => checkpoint::run(options, scratch),
            Suite::Network => network::run(options, scratch),
            Suite::Node => package::run(options, scratch, Language::Node),
            Suite::Python => package::run(options, scratch, Language::Python),
            Suite::Scale => scale::run(options, scratch),
        }
    }
}

/// Long enough for a pool's refill to finish, so that it slows no other case.
const SAMPLE_DELAY: Duration = Duration::from_millis(20);

/// Returns the schedule for timing single dispatches.
fn build_latency_schedule(options: &Options) -> Schedule {
    let time_budget = Duration::from_millis(options.select_by_mode(700, 40));
    Schedule { rounds: options.select_by_mode(48, 3), time_budget, delay: SAMPLE_DELAY }
}

fn format_grant_count(count: usize) -> String {
    format!("{} grant{}", format_thousands(count), if count == 1 { "" } else { "s" })
}
