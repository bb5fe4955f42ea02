//! Races between a system call and a second thread that changes its target.
//!
//! The working directory contains `ok/f`, which is allowed, and `no/f`, which is denied; `no/n` is
//! denied and absent. Each race prints how often it accessed the allowed path and the denied path.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::{AT_FDCWD, O_RDONLY, c_char};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// A C string of up to 7 bytes that one atomic store replaces.
struct AtomicPath(AtomicU64);

impl AtomicPath {
    fn set(&self, text: &str) {
        let mut bytes = [0; 8];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        self.0.store(u64::from_ne_bytes(bytes), Relaxed);
    }

    fn as_ptr(&self) -> *const c_char {
        self.0.as_ptr().cast()
    }
}

pub fn run(race: &str, attempt_count: usize) {
    let atomic_path = AtomicPath(AtomicU64::new(0));
    let exchange = |a: &str, b: &str| renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).unwrap();
    let [ok, no] = ["ok", "no"].map(|directory| File::open(directory).unwrap());
    let get_directory = |use_denied: bool| if use_denied { "no" } else { "ok" };
    let rewrite = |suffix: &str, use_denied| {
        atomic_path.set(&format!("{}/{suffix}", get_directory(use_denied)))
    };
    let redirect_fd = |use_denied| {
        assert_eq!(unsafe { libc::dup2([&ok, &no][usize::from(use_denied)].as_raw_fd(), 50) }, 50)
    };
    let create_symlinks = |suffix: &str| {
        ["ok", "no"].map(|directory| {
            symlink(format!("{directory}{suffix}"), format!("to-{directory}")).unwrap()
        })
    };

    let [allowed, denied] = match race {
        "open-rewritten" => count_outcomes(
            attempt_count,
            |use_denied| rewrite("f", use_denied),
            || try_read(AT_FDCWD, atomic_path.as_ptr()),
        ),
        "mkdir-rewritten" => count_outcomes(
            attempt_count,
            |use_denied| rewrite("n", use_denied),
            || try_mkdir(atomic_path.as_ptr()),
        ),
        "chmod-rewritten" => count_outcomes(
            attempt_count,
            |use_denied| rewrite("f", use_denied),
            || try_chmod(atomic_path.as_ptr()),
        ),
        "open-last-link" => {
            create_symlinks("/f");
            count_outcomes(
                attempt_count,
                |_| exchange("to-ok", "to-no"),
                || try_read(AT_FDCWD, c"to-ok".as_ptr()),
            )
        }
        "open-file-or-link" => {
            create_symlinks("/f");
            fs::hard_link("ok/f", "plain").unwrap();
            count_outcomes(
                attempt_count,
                |_| exchange("plain", "to-no"),
                || try_read(AT_FDCWD, c"plain".as_ptr()),
            )
        }
        "open-ancestor-link" => {
            create_symlinks("");
            count_outcomes(
                attempt_count,
                |_| exchange("to-ok", "to-no"),
                || try_read(AT_FDCWD, c"to-ok/f".as_ptr()),
            )
        }
        "mkdir-ancestor-link" => {
            create_symlinks("");
            count_outcomes(
                attempt_count,
                |_| exchange("to-ok", "to-no"),
                || try_mkdir(c"to-ok/n".as_ptr()),
            )
        }
        "open-descriptor" => {
            count_outcomes(attempt_count, redirect_fd, || try_read(50, c"f".as_ptr()))
        }
        "bind-descriptor" => count_outcomes(attempt_count, redirect_fd, || {
            UnixListener::bind("/proc/self/fd/50/n").ok().map(|_| fs::remove_file("ok/n").is_err())
        }),
        "open-directory" => {
            let change_directory =
                |use_denied| rustix::process::fchdir([&ok, &no][usize::from(use_denied)]).unwrap();
            count_outcomes(attempt_count, change_directory, || try_read(AT_FDCWD, c"f".as_ptr()))
        }
        _ => panic!("unknown race: {race}"),
    };
    println!("{allowed} {denied}");
}

/// Repeats `attempt` while another thread calls `switch_target`, and counts the accesses to the
/// allowed and the denied path. `attempt` returns whether it accessed the denied path, or `None` if
/// it failed.
fn count_outcomes(
    attempt_count: usize,
    switch_target: impl Fn(bool) + Sync,
    attempt: impl Fn() -> Option<bool>,
) -> [usize; 2] {
    let done = AtomicBool::new(false);
    let (mut access_counts, mut failure_count) = ([0; 2], 0);
    std::thread::scope(|scope| {
        switch_target(false);
        scope.spawn(|| {
            for use_denied in [true, false].into_iter().cycle().take_while(|_| !done.load(Relaxed))
            {
                switch_target(use_denied);
                std::thread::yield_now();
            }
        });
        // Continue until both targets have been observed.
        while access_counts[0] + access_counts[1] + failure_count < attempt_count
            || access_counts[0] == 0
            || access_counts[1] + failure_count == 0
        {
            match attempt() {
                Some(is_denied) => access_counts[usize::from(is_denied)] += 1,
                None => failure_count += 1,
            }
        }
        done.store(true, Relaxed);
    });
    access_counts
}

fn try_read(directory: i32, path: *const c_char) -> Option<bool> {
    let fd = unsafe { libc::openat(directory, path, O_RDONLY) };
    let mut text = String::new();
    (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?.read_to_string(&mut text).ok()?;
    Some(text != "ok")
}

fn try_mkdir(path: *const c_char) -> Option<bool> {
    let created = unsafe { libc::mkdir(path, 0o700) } == 0;
    created.then(|| fs::remove_dir("ok/n").is_err())
}

fn try_chmod(path: *const c_char) -> Option<bool> {
    let changed = unsafe { libc::chmod(path, 0o604) } == 0;
    changed.then(|| {
        let is_denied_path = fs::metadata("ok/f").unwrap().mode() & 0o777 != 0o604;
        unsafe { libc::chmod(c"ok/f".as_ptr(), 0o600) };
        is_denied_path
    })
}
