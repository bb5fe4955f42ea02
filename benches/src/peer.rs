//! The peer sandboxes, and the command line that gives each the same jail as pinfold.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, bail};
use pinfold::{Arm, Report, Sandbox};

use crate::Options;
use crate::jail::{JailSpec, interleave_flag};

#[derive(Clone, Copy)]
pub enum Peer {
    FloorLandlock,
    FloorMounts,
    Bwrap13,
    SystemBwrap,
    Landrun,
    Sandlock,
    Nono,
    Codex,
}

use Peer::*;

impl Peer {
    pub const ALL: [Peer; 8] =
        [FloorLandlock, FloorMounts, Bwrap13, SystemBwrap, Landrun, Sandlock, Nono, Codex];

    pub fn name(self) -> &'static str {
        match self {
            FloorLandlock => "floor, Landlock alone",
            FloorMounts => "floor, with mounts",
            Bwrap13 => "bare bwrap 0.13",
            SystemBwrap => "bare system bwrap",
            Landrun => "landrun",
            Sandlock => "sandlock",
            Nono => "nono run",
            Codex => "codex sandbox",
        }
    }

    /// Returns the path of the peer's executable, or `None` if it is not installed.
    pub fn find_executable(self, options: &Options) -> Option<PathBuf> {
        let file_name = match self {
            FloorLandlock | FloorMounts => "floor",
            Bwrap13 => "bwrap-0.13",
            SystemBwrap => "/usr/bin/bwrap",
            Landrun => "landrun",
            Sandlock => "sandlock",
            Nono => "nono",
            Codex => "codex",
        };
        options.peers.join(file_name).canonicalize().ok()
    }

    /// Builds the peer's command line, excluding `--` and the program. Returns `None` if the peer
    /// is not installed.
    pub fn build_command(self, options: &Options, spec: &JailSpec) -> Result<Option<Command>> {
        let Some(program) = self.find_executable(options) else { return Ok(None) };
        let mut command = Command::new(&program);
        let grant_args = |read, write| {
            interleave_flag(read, &spec.read).chain(interleave_flag(write, &spec.write))
        };
        match self {
            FloorLandlock => add_floor_args(command.arg("landlock"), &get_plan(spec)?, false)?,
            FloorMounts => add_floor_args(command.arg("mounts"), &get_plan(spec)?, true)?,
            Bwrap13 | SystemBwrap => add_mount_args(&mut command, &get_plan(spec)?)?,
            Landrun => {
                let baseline = get_baseline()?;
                command
                    .args(interleave_flag("--rox", &baseline.read))
                    .args(interleave_flag("--rw", &baseline.write));
                command.args(grant_args("--rox", "--rwx"))
            }
            Sandlock => {
                let baseline = get_baseline()?;
                command
                    .arg("run")
                    .args(interleave_flag("-r", &baseline.read))
                    .args(interleave_flag("-w", &baseline.write));
                command.args(grant_args("-r", "-w"))
            }
            // nono and Codex provide their own system baselines.
            Nono => {
                let quiet_variables = ["NO_UPDATE_CHECK", "NO_PACK_UPDATE_HINTS", "NO_SAVE_PROMPT"];
                command.envs(quiet_variables.map(|name| (format!("NONO_{name}"), "1")));
                command.args(["run", "--silent", "--block-net", "--allow-cwd"]);
                command.args(grant_args("--read", "--allow"))
            }
            Codex => {
                let config_directory = configure_codex(&program, spec)?;
                command.env("CODEX_HOME", config_directory).args(["sandbox", "-P", "bench"])
            }
        };
        Ok(Some(command))
    }
}

fn get_plan(spec: &JailSpec) -> Result<Report> {
    Ok(Sandbox::new(spec.freeze_grants()?).arm(Arm::Native).check()?)
}

/// Returns the system files and devices that pinfold's baseline grants on this host.
fn get_baseline() -> Result<JailSpec> {
    let mounts = get_plan(&JailSpec::default())?.mounts;
    let paths_of_kind = |kind| {
        mounts.iter().filter(|mount| mount.kind == kind).map(|mount| mount.at.clone()).collect()
    };
    Ok(JailSpec { read: paths_of_kind("ro"), write: paths_of_kind("dev") })
}

/// Adds the arguments that give the floor the grants of `plan`, and with `has_mounts` also its
/// other mounts.
fn add_floor_args<'a>(
    floor: &'a mut Command,
    plan: &Report,
    has_mounts: bool,
) -> Result<&'a mut Command> {
    for mount in plan.mounts.iter().filter(|mount| mount.at != Path::new("/")) {
        match mount.kind {
            "ro" if mount.at.is_dir() => floor.arg("-r"),
            "ro" => floor.arg("-f"),
            "rw" => floor.arg("-w"),
            "dev" => floor.arg("-d"),
            // The floor creates each mount point's parents implicitly.
            "dir" => continue,
            _ if !has_mounts => continue,
            "devices" | "tmpfs" | "lead" => floor.arg("-t"),
            "proc" => floor.arg("-p"),
            "terminals" => floor.arg("-y"),
            "link" => floor.arg("-s").args(&mount.source).arg("-l"),
            other => {
                bail!("the floor has no equivalent of the {other} mount at {}", mount.at.display())
            }
        }
        .arg(&mount.at);
    }
    Ok(floor)
}

/// Adds the arguments that make `bwrap` create the namespaces and mounts of `plan`.
fn add_mount_args<'a>(bwrap: &'a mut Command, plan: &Report) -> Result<&'a mut Command> {
    bwrap.args(["user", "pid", "ipc", "net"].map(|name| format!("--unshare-{name}")));
    for mount in &plan.mounts {
        let target = &mount.at;
        match mount.kind {
            "devices" => bwrap.arg("--dev"),
            // bwrap creates the root and each mount point's parents implicitly, and `--dev`
            // populates `/dev`.
            "dir" => continue,
            "tmpfs" => bwrap.arg("--tmpfs"),
            _ if target == Path::new("/") || target.starts_with("/dev") => continue,
            "ro" => bwrap.arg("--ro-bind").arg(target),
            "rw" => bwrap.arg("--bind").arg(target),
            "link" => bwrap.arg("--symlink").args(&mount.source),
            "lead" => bwrap.arg("--tmpfs"),
            "proc" => bwrap.arg("--proc"),
            other => {
                bail!("bare bwrap has no equivalent of the {other} mount at {}", target.display())
            }
        }
        .arg(target);
    }
    for read_only_mount in
        plan.mounts.iter().filter(|mount| ["lead", "devices", "proc"].contains(&mount.kind))
    {
        bwrap.arg("--remount-ro").arg(&read_only_mount.at);
    }
    Ok(bwrap)
}

/// Writes Codex's grants to its configuration file, and returns that file's directory.
fn configure_codex(program: &Path, spec: &JailSpec) -> Result<PathBuf> {
    let mut config = String::from(
        r#"check_for_update_on_startup = false
default_permissions = "bench"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
[permissions.bench.network]
enabled = false
[permissions.bench.filesystem]
":minimal" = "read"
"#,
    );
    // Codex re-executes itself inside the jail.
    writeln!(config, "{program:?} = \"read\"")?;
    for (paths, access) in [(&spec.read, "read"), (&spec.write, "write")] {
        paths.iter().try_for_each(|path| writeln!(config, "{path:?} = {access:?}"))?;
    }
    let config_directory = env::home_dir().unwrap_or_default().join("codex");
    fs::create_dir_all(&config_directory)?;
    fs::write(config_directory.join("config.toml"), config)?;
    Ok(config_directory)
}
