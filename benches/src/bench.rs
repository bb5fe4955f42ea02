//! Benchmarks pinfold against other sandboxes and prints Markdown tables. `benches/run` builds and
//! starts this program.

mod chart;
mod driver;
mod jail;
mod measure;
mod peer;
mod probe;
mod suite;
mod table;

use std::path::PathBuf;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use peer::Peer;
use suite::Suite;

#[derive(Parser)]
struct Options {
    /// Use fewer repetitions and smaller workloads.
    #[arg(long)]
    quick: bool,
    /// Path of the pinfold executable.
    #[arg(long)]
    pinfold: PathBuf,
    /// Directory that contains the peer sandboxes' executables.
    #[arg(long)]
    peers: PathBuf,
    /// The directory of Lua's C sources.
    #[arg(long)]
    lua: PathBuf,
    /// The directory that contains `node`, `node.mjs` and the installed Node.js package.
    #[arg(long)]
    node: Option<PathBuf>,
    /// The directory that contains `python.py` and the unpacked Python package.
    #[arg(long)]
    python: Option<PathBuf>,
    /// Output path of the start suite's SVG chart.
    #[arg(long)]
    chart: Option<PathBuf>,
    /// The suites to run; all by default.
    suites: Vec<Suite>,
}

impl Options {
    /// Returns `quick` under `--quick`, and `full` otherwise.
    fn select_by_mode<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }
}

fn main() -> Result<()> {
    pinfold::init();
    if env::args().nth(1).is_some_and(|argument| argument == probe::FLAG) {
        return probe::main();
    }
    let options = Options::parse();
    let is_selected = |suite| options.suites.is_empty() || options.suites.contains(&suite);
    ensure!(
        options.chart.is_none() || is_selected(Suite::Start),
        "--chart requires the start suite"
    );

    println!("{}.", describe_machine()?);
    if options.quick {
        println!("Quick run: the results are imprecise.");
    }
    let missing_peers =
        Peer::ALL.into_iter().filter(|peer| peer.find_executable(&options).is_none());
    let missing_peers: Vec<_> = missing_peers.map(Peer::name).collect();
    if !missing_peers.is_empty() {
        println!("Skipped because not installed (see `--peers`): {}.", missing_peers.join("; "));
    }

    let initial_directory = env::current_dir()?;
    for &suite in
        <Suite as clap::ValueEnum>::value_variants().iter().filter(|suite| is_selected(**suite))
    {
        let scratch = tempfile::tempdir_in(&initial_directory)?;
        suite.run(&options, scratch.path()).with_context(|| format!("{suite:?} suite"))?;
        env::set_current_dir(&initial_directory)?;
    }
    Ok(())
}

fn get_core_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn describe_machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let uname = rustix::system::uname();
    let model = model.map_or(uname.machine().to_str()?, |(_, model)| model);
    Ok(format!("Linux {}, {} cores of {model}", uname.release().to_str()?, get_core_count()))
}
