//! Measurements that need a separate process, either to read its peak memory or to run in a jail.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::BufReader;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, hint, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::jail::JailSpec;
use crate::measure::time_call;
use crate::suite::checkpoint::measure_child;

pub const FLAG: &str = "--probe";

pub struct Measurement {
    pub elapsed: Duration,
    /// Peak resident set size, or `None` if the probe cannot read `/proc`.
    pub megabytes: Option<f64>,
}

/// Builds the argv of the probe selected by `args`, for running in a jail.
pub fn build_argv(args: &[&str]) -> Result<Vec<OsString>> {
    let prefix = [env::current_exe()?.into(), FLAG.into()];
    Ok(prefix.into_iter().chain(args.iter().map(OsString::from)).collect())
}

/// Runs the probe selected by `args` without a sandbox.
pub fn run_unconfined(args: &[&str]) -> Result<Measurement> {
    run_and_parse(Command::new(env::current_exe()?).arg(FLAG).args(args))
}

/// Runs `command`, which must execute a probe, and parses the probe's output.
pub fn run_and_parse(command: &mut Command) -> Result<Measurement> {
    let output = command.stdin(Stdio::null()).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", output.status, stderr.trim());
    let stdout = String::from_utf8(output.stdout)?;
    let mut numbers = stdout.split_whitespace().map(str::parse::<f64>);
    let elapsed = Duration::from_secs_f64(numbers.next().context("the probe printed nothing")??);
    let kibibytes = numbers.next().transpose()?;
    Ok(Measurement { elapsed, megabytes: kibibytes.map(|peak| peak * 1024.0 / 1e6) })
}

/// Entry point of the probe process. Prints the elapsed seconds and the peak memory in KiB.
pub fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(2).collect();
    let elapsed = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["freeze", count] => {
            let half_count = count.parse::<usize>()? / 2;
            let list_directories = |kind| {
                (0..half_count).map(|index| format!("/srv/jobs/{kind}/d{index}").into()).collect()
            };
            let spec = JailSpec { read: list_directories("in"), write: list_directories("out") };
            time_call(|| hint::black_box(spec.freeze_grants()).map(drop))?
        }
        ["verify", path] => {
            let journal = BufReader::with_capacity(1 << 16, File::open(path)?);
            time_call(|| Ok(pinfold::journal::verify(journal, None).map(drop)?))?
        }
        ["repeat", operation, count, path] => repeat_operation(operation, count.parse()?, path)?,
        ["repeat-concurrently", process_count, operation, count, path] => {
            repeat_concurrently(process_count.parse()?, operation, count, path)?
        }
        ["download", address, count, size] => {
            crate::suite::network::download(address, count.parse()?, size.parse()?)?
        }
        ["child", ref argv @ ..] if !argv.is_empty() => return measure_child(argv),
        _ => bail!("unknown probe: {args:?}"),
    };
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    println!("{} {}", elapsed.as_secs_f64(), peak.unwrap_or_default());
    Ok(())
}

/// Returns the mean duration of `count` file operations, after as many for warm-up.
fn repeat_operation(operation: &str, count: u32, path: &str) -> Result<Duration> {
    let new_path = format!("{path}.new");
    let perform = |_| match operation {
        "read" => Ok(File::open(path).map(drop)?),
        "write" => Ok(File::create(path).map(drop)?),
        "create" => Ok(File::create_new(&new_path).and_then(|_| fs::remove_file(&new_path))?),
        _ => bail!("unknown operation: {operation}"),
    };
    (0..count).try_for_each(perform)?;
    Ok(time_call(|| (0..count).try_for_each(perform))? / count)
}

/// Runs [`repeat_operation`] in `process_count` processes, each with its index appended to `path`.
/// Returns the elapsed time divided by the total number of operations.
fn repeat_concurrently(
    process_count: u32,
    operation: &str,
    count: &str,
    path: &str,
) -> Result<Duration> {
    let run_child =
        |index| run_unconfined(&["repeat", operation, count, &format!("{path}{index}")]);
    thread::scope(|scope| {
        let children: Vec<_> =
            (0..process_count).map(|index| scope.spawn(move || run_child(index))).collect();
        let mut longest = Duration::ZERO;
        for child in children {
            longest = longest.max(child.join().expect("a panic aborts the process")?.elapsed);
        }
        Ok(longest / process_count)
    })
}
