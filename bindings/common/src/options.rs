//! The options of a sandbox and of a command.

use std::path::Path;

use pinfold::{Arm, Command, Grants, Guarantee, Journal, Limit, Result, Sandbox};
use serde::Deserialize;

use crate::input::Seconds;
use crate::text::Text;

/// The options of a sandbox. See [`parse`](crate::parse).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxOptions {
    journal: Option<Text>,
    journal_sync: Option<bool>,
    /// The name of an arm, or `auto`.
    arm: Option<String>,
    allow_missing: Vec<Guarantee>,
    emulation: Option<bool>,
    bwrap: Option<Text>,
    spares: usize,
}

impl SandboxOptions {
    /// Creates a sandbox whose stage is the executable `stage_path`, and opens its journal.
    pub fn build(&self, grants: Grants, stage_path: &Path) -> Result<Sandbox> {
        let mut sandbox = Sandbox::new(grants).helper(stage_path).spares(self.spares);
        sandbox = sandbox.emulation(self.emulation.unwrap_or(true));
        sandbox = self.allow_missing.iter().copied().fold(sandbox, Sandbox::allow_missing);
        if let Some(name) = self.arm.as_deref().filter(|&name| name != "auto") {
            sandbox = sandbox.arm(name.parse::<Arm>()?);
        }
        if let Some(path) = &self.bwrap {
            sandbox = sandbox.bwrap(&path.0);
        }
        // Opening the journal creates its file, so it follows all validation.
        if let Some(path) = &self.journal {
            let journal = Journal::open(path)?.with_sync(self.journal_sync.unwrap_or(true));
            sandbox = sandbox.journal(journal);
        }
        Ok(sandbox)
    }
}

/// The options of a command, except its descriptors. See [`parse`](crate::parse).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CommandOptions {
    cwd: Option<Text>,
    /// Pairs of a name and a value. A `null` value removes the variable.
    env: Vec<(Text, Option<Text>)>,
    clear_env: bool,
    timeout: Option<Seconds>,
    max_memory: Option<u64>,
    max_address_space: Option<u64>,
    max_cpu: Option<Seconds>,
    max_processes: Option<u64>,
    max_file_size: Option<u64>,
    explain: bool,
}

impl CommandOptions {
    /// Whether the caller asked for an explanation.
    pub fn is_explain_enabled(&self) -> bool {
        self.explain
    }

    /// Sets these options on `command`.
    pub fn apply(&self, command: &mut Command) {
        command.explain(self.explain);
        if let Some(directory) = &self.cwd {
            command.current_dir(directory);
        }
        if self.clear_env {
            command.env_clear();
        }
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(timeout) = self.timeout {
            command.timeout(timeout.0);
        }
        let limits = [
            self.max_memory.map(Limit::Memory),
            self.max_address_space.map(Limit::AddressSpace),
            self.max_cpu.map(|time| Limit::CpuSeconds(time.0.as_secs_f64().ceil() as u64)),
            self.max_processes.map(Limit::Processes),
            self.max_file_size.map(Limit::FileSize),
        ];
        for limit in limits.into_iter().flatten() {
            command.limit(limit);
        }
    }
}
