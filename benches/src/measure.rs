//! Times benchmark cases in interleaved rounds, so that drift in machine speed affects all equally.

use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// A named operation that can be timed repeatedly. It becomes one table row.
pub struct BenchmarkCase<'a> {
    name: String,
    is_peer: bool,
    sample: Box<dyn FnMut() -> Result<Duration> + 'a>,
}

impl<'a> BenchmarkCase<'a> {
    pub fn new(name: impl Into<String>, sample: impl FnMut() -> Result<Duration> + 'a) -> Self {
        BenchmarkCase { name: name.into(), is_peer: false, sample: Box::new(sample) }
    }

    /// Creates a case whose sample is the mean of `call_count` calls, for operations that are too
    /// fast to time individually.
    pub fn batched<T, E>(name: &str, call_count: u32, call: impl Fn() -> Result<T, E> + 'a) -> Self
    where
        anyhow::Error: From<E>,
    {
        let batch = move || Ok((0..call_count).try_for_each(|_| call().map(drop))?);
        BenchmarkCase::new(name, move || Ok(time_call(&batch)? / call_count))
    }

    pub fn with_name(self, name: String) -> Self {
        BenchmarkCase { name, ..self }
    }

    /// Marks the case as a peer sandbox, so that its failure is reported in the table. Any other
    /// failure aborts the benchmark.
    pub fn mark_as_peer(self) -> Self {
        BenchmarkCase { is_peer: true, ..self }
    }
}

/// Each case's name with its median in seconds, or the error of a peer that failed.
pub type Medians = Vec<(String, Result<f64>)>;

pub struct Schedule {
    pub rounds: usize,
    /// Time budget per case. A case that would exceed it skips evenly spaced rounds.
    pub time_budget: Duration,
    /// Delay before each sample, during which the kernel tears down the previous jail.
    pub delay: Duration,
}

impl Schedule {
    pub fn with_rounds(rounds: usize) -> Schedule {
        Schedule { rounds, time_budget: Duration::MAX, delay: Duration::ZERO }
    }

    /// Runs each case once as a warm-up, then in rounds, shuffling the order in every round.
    pub fn run(&self, mut cases: Vec<BenchmarkCase>) -> Result<Medians> {
        let take_sample = |case: &mut BenchmarkCase| {
            thread::sleep(self.delay);
            (case.sample)()
        };
        let mut results = Vec::new();
        let mut cases_by_round = vec![Vec::new(); self.rounds];
        for (case_index, case) in cases.iter_mut().enumerate() {
            results.push(match take_sample(case) {
                Err(error) if case.is_peer => Err(error),
                warm_up => {
                    let sample_count =
                        self.compute_sample_count(warm_up.with_context(|| case.name.clone())?);
                    (0..sample_count).for_each(|sample_index| {
                        cases_by_round[sample_index * self.rounds / sample_count].push(case_index)
                    });
                    Ok(Vec::new())
                }
            });
        }
        let mut rng = fastrand::Rng::with_seed(0);
        for mut round in cases_by_round {
            rng.shuffle(&mut round);
            for case_index in round {
                let (case, result) = (&mut cases[case_index], &mut results[case_index]);
                let Ok(samples) = result else { continue };
                match take_sample(case) {
                    Err(error) if case.is_peer => *result = Err(error),
                    sample => samples.push(sample.with_context(|| case.name.clone())?),
                }
            }
        }
        let names = cases.into_iter().map(|case| case.name);
        Ok(names.zip(results.into_iter().map(|samples| samples.map(compute_median))).collect())
    }

    fn compute_sample_count(&self, sample_duration: Duration) -> usize {
        (self.time_budget.div_duration_f64(sample_duration) as usize)
            .clamp(self.rounds.div_ceil(16), self.rounds)
    }
}

fn compute_median(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]).as_secs_f64() / 2.0
}

pub fn time_call(operation: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start_time = Instant::now();
    operation()?;
    Ok(start_time.elapsed())
}

/// Runs `command` with its standard streams on `/dev/null`. On failure it is rerun to capture
/// stderr, because a pipe would add to the measured time.
pub fn run_command(command: &mut Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let status =
        status.with_context(|| format!("cannot spawn {}", command.get_program().display()))?;
    if !status.success() {
        let rerun_output = command.stderr(Stdio::piped()).output()?;
        bail!("{status}: {}", String::from_utf8_lossy(&rerun_output.stderr).trim());
    }
    Ok(())
}
