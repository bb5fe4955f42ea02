//! The arm whose mounts are created by `bwrap --bind-fd`.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use super::jail::{BwrapStartup, Jail};
use super::{StageConfig, join_library_path, keep_fd_number, to_c_strings};
use crate::error::{Context, HostError, Result};
use crate::host::{Arm, Host};
use crate::path::{Stat, proc_fd_path};
use crate::pin::Pinned;
use crate::plan::{BindMode, Mount, MountKind};
use crate::policy::DEVICES;
use crate::protocol::Channel;
use crate::protocol::format_stage_args;
use crate::sys::spawn::{Executable, Spawn};

/// bwrap's `MAX_ARGS`.
const MAX_ARGUMENTS: usize = 9000;

/// The paths that `--dev` creates in addition to [`DEVICES`]. That option is bwrap's only way to
/// mount a devpts.
const CREATED_BY_DEV_OPTION: [&str; 7] =
    ["/dev/null", "/dev/pts", "/dev/ptmx", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"];

/// bwrap's command line. Every path is absolute and is the operand of an option, so none can be
/// parsed as an option.
struct BwrapArgs<'a> {
    args: Vec<OsString>,
    /// bwrap closes each descriptor after using it, so a second use needs a duplicate.
    duplicated_fds: Vec<OwnedFd>,
    dev_null: BorrowedFd<'a>,
}

pub(super) fn spawn_bwrap(host: &Host, config: StageConfig, pinned: &Pinned) -> Result<Jail> {
    let (bwrap, stage, dev_null) = (host.bwrap()?, host.stage()?, host.dev_null()?);
    let (channel, stage_end) = Channel::pair().context("create the stage's channel")?;
    let mut command_line = BwrapArgs { args: Vec::new(), duplicated_fds: Vec::new(), dev_null };
    command_line.push_args(&[
        "bwrap",
        "--unshare-user",
        "--unshare-pid",
        "--unshare-ipc",
        "--as-pid-1",
    ]);
    command_line.push_args(if config.private_network { &["--unshare-net"] } else { &[] });
    command_line.push_args(&["--cap-drop", "ALL"]);
    if config.uid.is_root() {
        // The stage needs these to remount the devices read-only, and then drops them.
        command_line.push_args(&["--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_SETPCAP"]);
    }
    command_line.push_mounts(pinned)?;
    if let Some(path) = join_library_path(host.extra_libraries(pinned.plan.has_baseline)?) {
        command_line.push_args(&["--setenv", "LD_LIBRARY_PATH"]).push_arg(path);
    }
    command_line.push_args(&["--chdir", "/", "--"]).push_arg(proc_fd_path(&stage.fd));
    command_line.args.extend(format_stage_args(config, stage_end.as_raw_fd()));
    if command_line.args.len() > MAX_ARGUMENTS {
        let argument_count = command_line.args.len();
        let cause = format!(
            "the mounts take {argument_count} arguments, past bwrap's limit of {MAX_ARGUMENTS}"
        );
        return Err(HostError::new(cause, "grant fewer, larger directories")
            .with_hint(Arm::Native.to_hint("or run without bwrap"))
            .into());
    }

    let (stderr_reader, stderr_writer) =
        pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).context("create a pipe")?;
    let inherited_fds = pinned
        .fds
        .iter()
        .flatten()
        .chain(&command_line.duplicated_fds)
        .chain([&stage_end, &stage.fd]);
    let standard_fds = [(dev_null, 0), (dev_null, 1), (stderr_writer.as_fd(), 2)];
    let spawn = Spawn {
        argv: &to_c_strings(command_line.args),
        fds: inherited_fds.map(|fd| keep_fd_number(fd.as_fd())).chain(standard_fds).collect(),
        block_all_signals: true,
        ..Spawn::default()
    };
    let channel_end =
        (stage_end.as_raw_fd(), Stat::of(&stage_end).context("create the stage's channel")?.id.ino);
    let result = spawn.start(Executable::Pinned(bwrap.fd.as_fd()));
    let process = result.map_err(|(_, errno)| errno).path_context("start", &bwrap.path)?;
    Ok(Jail::new(config, channel, process)
        .with_bwrap_startup(BwrapStartup { stderr: stderr_reader, channel_end }))
}

impl BwrapArgs<'_> {
    fn push_args(&mut self, args: &[&str]) -> &mut Self {
        self.args.extend(args.iter().map(Into::into));
        self
    }

    fn push_arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args.push(arg.as_ref().to_owned());
        self
    }

    fn push_duplicate_fd(&mut self, fd: BorrowedFd) -> Result<&mut Self> {
        let duplicate = fd.try_clone_to_owned().context("duplicate a descriptor for bwrap")?;
        self.push_arg(duplicate.as_raw_fd().to_string()).duplicated_fds.push(duplicate);
        Ok(self)
    }

    fn push_file_mask(&mut self, target: &Path) -> Result<&mut Self> {
        let dev_null = self.dev_null;
        Ok(self
            .push_args(&["--perms", "0000", "--ro-bind-data"])
            .push_duplicate_fd(dev_null)?
            .push_arg(target))
    }

    /// The contents are read from the pinned inode, so no path is resolved again.
    fn push_copy(&mut self, pin_fd: BorrowedFd, target: &Path) -> Result<&mut Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = match rustix::fs::open(proc_fd_path(pin_fd), flags, Mode::empty()) {
            // An ACL or a security module forbids the read, as it would for the command.
            Err(Errno::ACCESS) => return self.push_file_mask(target),
            result => result.path_context("open", target)?,
        };
        self.push_args(&["--perms", "0444", "--file"]).push_arg(file.as_raw_fd().to_string());
        self.duplicated_fds.push(file);
        Ok(self.push_arg(target))
    }

    fn push_mounts(&mut self, pinned: &Pinned) -> Result<()> {
        let mounts = &pinned.plan.mounts;
        let has_devpts = mounts.iter().any(|mount| mount.kind == MountKind::Devpts);
        let mut is_fd_used = vec![false; pinned.fds.len()];
        for mount @ Mount { target, kind, .. } in mounts {
            let is_created_by_dev_option = || {
                DEVICES.iter().chain(&CREATED_BY_DEV_OPTION).any(|path| target.as_os_str() == *path)
            };
            let directory_mode = format!("{:04o}", mount.get_directory_mode());
            match *kind {
                MountKind::Dev if has_devpts => {
                    self.push_args(&["--dev"]).push_arg(target);
                    let is_planned =
                        |path: &&Path| mounts.iter().any(|mount| mount.target == *path);
                    for unplanned_device in
                        DEVICES.iter().map(Path::new).filter(|path| !is_planned(path))
                    {
                        self.push_file_mask(unplanned_device)?;
                    }
                    continue;
                }
                MountKind::Mask { is_dir: false, .. } => self.push_file_mask(target)?,
                _ if has_devpts && is_created_by_dev_option() => continue,
                // A mount by descriptor is always nodev. The stage compares this one with its pin.
                MountKind::Bind { pin, mode: BindMode::Device } => self
                    .push_args(&["--dev-bind"])
                    .push_arg(&pinned.plan.pins[pin].path)
                    .push_arg(target),
                MountKind::Bind { pin, mode } => {
                    let Some(pin_fd) = &pinned.fds[pin] else { continue };
                    self.push_arg(if mode == BindMode::Writable {
                        "--bind-fd"
                    } else {
                        "--ro-bind-fd"
                    });
                    match std::mem::replace(&mut is_fd_used[pin], true) {
                        true => self.push_duplicate_fd(pin_fd.as_fd())?.push_arg(target),
                        false => self.push_arg(pin_fd.as_raw_fd().to_string()).push_arg(target),
                    }
                }
                MountKind::Copy { pin } => {
                    let Some(pin_fd) = &pinned.fds[pin] else { continue };
                    self.push_copy(pin_fd.as_fd(), target)?
                }
                MountKind::Mask { .. } => self
                    .push_args(&["--perms", "0000", "--tmpfs"])
                    .push_arg(target)
                    .push_arg("--remount-ro")
                    .push_arg(target),
                MountKind::Proc { .. } => self.push_arg("--proc").push_arg(target),
                MountKind::SkeletonTmpfs if mount.is_root() => {
                    self.push_args(&["--chmod", &directory_mode, "/"])
                }
                MountKind::SkeletonTmpfs => {
                    self.push_args(&["--perms", &directory_mode, "--tmpfs"]).push_arg(target)
                }
                MountKind::WritableTmpfs => {
                    self.push_args(&["--perms", "1777", "--tmpfs"]).push_arg(target)
                }
                MountKind::Dev | MountKind::Devpts | MountKind::RenameBarrier => {
                    self.push_arg("--tmpfs").push_arg(target)
                }
                MountKind::Symlink(ref symlink_target) => {
                    self.push_arg("--symlink").push_arg(symlink_target).push_arg(target)
                }
                MountKind::Dir => {
                    self.push_args(&["--perms", &directory_mode, "--dir"]).push_arg(target)
                }
            };
        }
        for mount in mounts.iter().filter(|mount| mount.kind.is_remounted_read_only()) {
            self.push_arg("--remount-ro").push_arg(&mount.target);
        }
        Ok(())
    }
}
