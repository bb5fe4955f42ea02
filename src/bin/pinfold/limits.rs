//! Applies the limit flags of `pinfold run`, and reports the one that killed the command.

use std::time::Duration;

use humantime::format_duration;
use pinfold::{Command, KillCause, Limit};

use crate::args::Limits;

pub fn apply_limits(command: &mut Command, limits: &Limits) {
    if let Some(timeout) = limits.timeout {
        command.timeout(timeout);
    }
    let resource_limits = [
        limits.max_memory.map(Limit::Memory),
        limits.max_address_space.map(Limit::AddressSpace),
        limits.max_cpu.map(round_up_to_seconds).map(Limit::CpuSeconds),
        limits.max_processes.map(Limit::Processes),
        limits.max_file_size.map(Limit::FileSize),
    ];
    for limit in resource_limits.into_iter().flatten() {
        command.limit(limit);
    }
}

/// Returns `None` for a cause that no flag in `limits` explains.
pub fn describe_kill(cause: KillCause, limits: &Limits) -> Option<String> {
    Some(match cause {
        KillCause::Timeout => format!("timed out after {}", format_duration(limits.timeout?)),
        KillCause::Memory => format!(
            "killed: the jail exceeded its memory limit (--max-memory {})",
            format_size_argument(limits.max_memory?)
        ),
        KillCause::CpuTime => format!(
            "killed: the command reached its CPU time limit (--max-cpu {}s)",
            round_up_to_seconds(limits.max_cpu?)
        ),
        KillCause::FileSize => format!(
            "killed: the command wrote past its file size limit (--max-file-size {})",
            format_size_argument(limits.max_file_size?)
        ),
        KillCause::Seccomp => "killed by a seccomp filter (SIGSYS)\n  \
            hint: a jail cannot run 32-bit programs, so use a 64-bit build if this is one"
            .into(),
        _ => return None,
    })
}

fn round_up_to_seconds(time: Duration) -> u64 {
    time.as_secs_f64().ceil() as u64
}

/// Formats `byte_count` exactly, in the largest unit that divides it.
fn format_size_argument(byte_count: u64) -> String {
    let power = if byte_count == 0 { 0 } else { (byte_count.trailing_zeros() / 10).min(4) };
    format!("{}{}", byte_count >> (10 * power), ["", "K", "M", "G", "T"][power as usize])
}
