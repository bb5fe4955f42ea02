//! Seeded random file operations in the current directory. Many of them fail, which is intended.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use fastrand::Rng;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, XattrFlags,
};

/// Few names, so that operations collide. No symlink target leaves the directory.
const NAMES: [&str; 6] = ["a", "b", "c", "d d", "e\u{e9}", "f\n"];
const MODES: [u32; 9] = [0o644, 0o755, 0o700, 0o600, 0o775, 0o555, 0o444, 0o200, 0];

/// `workload SEED COUNT` performs COUNT operations, and `populate SEED COUNT` only additive ones.
pub fn run(name: &str, args: &[String]) -> bool {
    if !matches!(name, "workload" | "populate") {
        return false;
    }
    let mut workload = Workload { rng: Rng::with_seed(args[0].parse().unwrap()) };
    let operation_count = if name == "populate" { 11 } else { 26 };
    let mut success_count = 0;
    for _ in 0..args[1].parse().unwrap() {
        let operation = workload.rng.u32(..operation_count);
        success_count += usize::from(workload.perform(operation).is_ok());
    }
    println!("{success_count}");
    true
}

struct Workload {
    rng: Rng,
}

fn open_for_writing(path: &PathBuf, flags: i32) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(flags | libc::O_NONBLOCK).open(path)
}

fn set_mtime(path: &PathBuf, tv_sec: i64, tv_nsec: i64) -> io::Result<()> {
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

impl Workload {
    fn pick_name(&mut self) -> &'static str {
        NAMES[self.rng.usize(..NAMES.len())]
    }

    /// A path of up to five components, whose parent exists.
    fn pick_path(&mut self) -> PathBuf {
        let mut path = PathBuf::from(self.pick_name());
        while path.is_dir() && path.iter().count() < 5 && self.rng.u8(..4) != 0 {
            path.push(self.pick_name());
        }
        path
    }

    fn pick_existing_path(&mut self) -> PathBuf {
        let mut candidates = (0..4).map(|_| self.pick_path());
        candidates.find(|path| path.symlink_metadata().is_ok()).unwrap_or_else(|| NAMES[0].into())
    }

    fn generate_text(&mut self) -> Vec<u8> {
        let line_count = if self.rng.u8(..20) == 0 { 20_000 } else { self.rng.usize(..12) };
        (0..line_count).flat_map(|_| [self.rng.lowercase() as u8, b'x', b'x', b'\n']).collect()
    }

    fn perform(&mut self, operation: u32) -> io::Result<()> {
        let (path, existing) = (self.pick_path(), self.pick_existing_path());
        let text = self.generate_text();
        let fd_path = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        match operation {
            0..=2 => fs::create_dir(path),
            3..=5 => open_for_writing(&path, libc::O_CREAT | libc::O_TRUNC)?.write_all(&text),
            6 => std::os::unix::fs::symlink(self.pick_name(), path),
            7 => fs::hard_link(existing, path),
            8 => {
                let name = ["user.one", "user.two"][self.rng.usize(..2)];
                Ok(rustix::fs::setxattr(
                    existing,
                    name,
                    &text[..text.len().min(9)],
                    XattrFlags::empty(),
                )?)
            }
            9 => match self.rng.u8(..3) {
                0 => Ok(rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0)?),
                _ => set_mtime(&existing, self.rng.i64(-1..3) * 86_400, self.rng.i64(0..2)),
            },
            10 => {
                // Mostly modes that leave the owner's access intact.
                let range = if self.rng.bool() { ..5 } else { ..MODES.len() };
                fs::set_permissions(existing, Permissions::from_mode(MODES[self.rng.usize(range)]))
            }
            11 => open_for_writing(&existing, libc::O_APPEND)?.write_all(&text),
            12 => {
                // Changes neither the size nor the mtime.
                let file = open_for_writing(&existing, 0)?;
                let metadata = file.metadata()?;
                file.write_all_at(&b"!"[..usize::from(metadata.len() > 0)], 0)?;
                file.set_modified(metadata.modified()?)
            }
            13 => Ok(nix::unistd::truncate(&existing, self.rng.i64(0..600_000))?),
            14 => write_through_mmap(&open_for_writing(&existing, 0)?),
            15 => fs::remove_file(existing),
            16 => fs::remove_dir(existing),
            17 => fs::remove_dir_all(existing),
            18 | 19 => fs::rename(existing, path),
            20 => {
                let other = self.pick_existing_path();
                Ok(rustix::fs::renameat_with(CWD, existing, CWD, other, RenameFlags::EXCHANGE)?)
            }
            21 => Ok(rustix::fs::removexattr(existing, "user.one")?),
            22 => {
                let flags = OFlags::TMPFILE | OFlags::WRONLY;
                let mut file = File::from(rustix::fs::open(".", flags, Mode::RWXU)?);
                file.write_all(&text)?;
                Ok(rustix::fs::linkat(CWD, fd_path(&file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
            }
            23 => {
                // Changes an inode after its path was unlinked.
                let file =
                    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&existing)?;
                fs::remove_file(existing)?;
                file.set_permissions(Permissions::from_mode(0o640))?;
                open_for_writing(&fd_path(&file), libc::O_TRUNC)?.write_all(&text)
            }
            24 => open_for_writing(&existing, 0).map(drop),
            _ => std::os::unix::net::UnixListener::bind(path).map(drop),
        }
    }
}

fn write_through_mmap(file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() == 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let (protection, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    unsafe {
        let address = libc::mmap(std::ptr::null_mut(), 1, protection, libc::MAP_SHARED, fd, 0);
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        *address.cast::<u8>() ^= 1;
        libc::munmap(address, 1);
    }
    Ok(())
}
