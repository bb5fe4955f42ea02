//! Modes whose system calls block, are interrupted, or run concurrently. Each panics on a wrong
//! result.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::thread::JoinHandleExt;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat, open};
use rustix::io::Errno;

static HANDLED_COUNT: AtomicUsize = AtomicUsize::new(0);

fn install_signal_handler(restart: bool) {
    extern "C" fn count_signal(_: i32) {
        HANDLED_COUNT.fetch_add(1, SeqCst);
    }
    let flags = if restart { SaFlags::SA_RESTART } else { SaFlags::empty() };
    unsafe {
        sigaction(
            Signal::SIGUSR1,
            &SigAction::new(SigHandler::Handler(count_signal), flags, SigSet::empty()),
        )
    }
    .unwrap();
}

fn send_signal<T>(thread: &JoinHandle<T>) {
    unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1) };
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

fn create_fifo(name: &str) {
    mknodat(CWD, name, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// Runs `work` on a new thread, and returns once that thread is sleeping.
fn spawn_blocked<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let thread = thread::spawn(move || {
        sender.send(rustix::thread::gettid().as_raw_pid()).unwrap();
        work()
    });
    wait_until_sleeping(&format!("/proc/self/task/{}/stat", receiver.recv().unwrap()));
    thread
}

fn wait_until_sleeping(stat_path: &str) {
    wait_until(|| {
        fs::read_to_string(stat_path).unwrap().rsplit(") ").next().unwrap().starts_with(['S', 'D'])
    });
}

/// Waits until the FIFO `name` has no reader. A broker that kept a dead caller's open would be one.
fn wait_until_no_reader(name: &str) {
    wait_until(|| {
        open(name, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty()).err() == Some(Errno::NXIO)
    });
}

pub fn open_fifo_in_both_orders() {
    create_fifo("pipe");
    let reader = spawn_blocked(|| fs::read_to_string("pipe").unwrap());
    fs::write("pipe", "reader first").unwrap();
    println!("{}", reader.join().unwrap());
    let writer = spawn_blocked(|| fs::write("pipe", "writer first").unwrap());
    println!("{}", fs::read_to_string("pipe").unwrap());
    writer.join().unwrap();
}

pub fn interrupt_fifo_open() {
    create_fifo("pipe");
    install_signal_handler(false);
    let reader = spawn_blocked(|| open("pipe", OFlags::RDONLY, Mode::empty()).err());
    send_signal(&reader);
    assert_eq!(reader.join().unwrap(), Some(Errno::INTR));
    let next = open("pipe", OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty());
    assert_eq!(next.err(), Some(Errno::NXIO), "the interrupted open still counts as a reader");
    println!("interrupted");
}

pub fn restart_fifo_open() {
    create_fifo("pipe");
    install_signal_handler(true);
    let reader = spawn_blocked(|| {
        std::io::read_to_string(File::from(open("pipe", OFlags::RDONLY, Mode::empty()).unwrap()))
    });
    for sent_count in 1..=3 {
        send_signal(&reader);
        wait_until(|| HANDLED_COUNT.load(SeqCst) == sent_count);
    }
    fs::write("pipe", "restarted").unwrap();
    println!("{}", reader.join().unwrap().unwrap());
}

/// Stops the process with SIGSTOP from one thread, while another is blocked in `open`.
pub fn stop_during_fifo_open() {
    create_fifo("pipe");
    let (child, mut status) = (unsafe { libc::fork() }, 0);
    if child == 0 {
        let reader = spawn_blocked(|| fs::read_to_string("pipe").unwrap());
        thread::sleep(Duration::from_millis(50));
        unsafe { libc::raise(libc::SIGSTOP) };
        return println!("{}", reader.join().unwrap());
    }
    unsafe { libc::waitpid(child, &mut status, libc::WUNTRACED) };
    assert!(libc::WIFSTOPPED(status));
    unsafe { libc::kill(child, libc::SIGCONT) };
    fs::write("pipe", "resumed").unwrap();
    unsafe { libc::waitpid(child, &mut status, 0) };
}

/// Calls `PTRACE_TRACEME`, as anti-debugging code does, and then raises a handled signal.
pub fn raise_signal_while_traced() {
    install_signal_handler(true);
    assert_eq!(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) }, 0);
    unsafe { libc::raise(libc::SIGUSR1) };
    println!("handled {}", HANDLED_COUNT.load(SeqCst));
}

pub fn kill_fifo_reader() {
    create_fifo("pipe");
    match unsafe { libc::fork() } {
        0 => panic!("{:?}", File::open("pipe")),
        child => unsafe {
            wait_until_sleeping(&format!("/proc/{child}/stat"));
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        },
    }
    wait_until_no_reader("pipe");
    println!("no reader");
}

pub fn block_many_opens() {
    let names: Vec<_> =
        (0..40).map(|index| format!("pipe{index}")).inspect(|name| create_fifo(name)).collect();
    let readers: Vec<_> = names
        .clone()
        .into_iter()
        .map(|name| spawn_blocked(|| fs::read_to_string(name).unwrap()))
        .collect();
    fs::write("plain", "not stalled").unwrap();
    for (name, reader) in names.iter().zip(readers).rev() {
        fs::write(name, name).unwrap();
        assert_eq!(&reader.join().unwrap(), name);
    }
    println!("{}", fs::read_to_string("plain").unwrap());
}

/// Repeats a sequence of system calls while signals arrive. Each one fails if it is performed
/// twice, or if the previous one was skipped.
pub fn run_under_signal_flood(restart: bool, round_count: usize) {
    install_signal_handler(restart);
    let worker = thread::spawn(move || {
        let retry_on_eintr = |call: &dyn Fn() -> rustix::io::Result<()>| loop {
            match call() {
                Err(Errno::INTR) if !restart => {}
                result => return result.unwrap(),
            }
        };
        let get_lowest_free_fd =
            || std::os::fd::AsRawFd::as_raw_fd(&rustix::io::dup(std::io::stdin()).unwrap());
        let before = get_lowest_free_fd();
        wait_until(|| HANDLED_COUNT.load(SeqCst) > 0);
        for _ in 0..round_count {
            retry_on_eintr(&|| rustix::fs::mkdir("d", Mode::RWXU));
            retry_on_eintr(&|| {
                open("d/a", OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::RWXU).map(drop)
            });
            retry_on_eintr(&|| rustix::fs::rename("d/a", "d/b"));
            retry_on_eintr(&|| rustix::fs::unlink("d/b"));
            retry_on_eintr(&|| rustix::fs::rmdir("d"));
        }
        assert_eq!(get_lowest_free_fd(), before, "a descriptor was leaked");
    });
    while !worker.is_finished() {
        send_signal(&worker);
        thread::sleep(Duration::from_micros(50));
    }
    worker.join().unwrap();
    println!("each once");
}

/// Prints how many directory opens and `chdir` calls, and then how many opens of `file`, failed with
/// `EINTR` while `signal_count` signals arrived.
pub fn count_interruptions(signal_count: usize) {
    install_signal_handler(false);
    // SAFETY: the structures are plain data, and the timer lives as long as the process.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGUSR1);
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        let period = libc::timespec { tv_sec: 0, tv_nsec: 200_000 };
        let setting = libc::itimerspec { it_interval: period, it_value: period };
        assert_eq!(libc::timer_settime(timer, 0, &setting, std::ptr::null_mut()), 0);
    }
    let count = |result: rustix::io::Result<()>| match result {
        Err(Errno::INTR) => 1,
        result => result.map(|()| 0).unwrap(),
    };
    let (mut directory_count, mut file_count) = (0, 0);
    while HANDLED_COUNT.load(SeqCst) < signal_count {
        directory_count += count(open(".", OFlags::DIRECTORY, Mode::empty()).map(drop));
        directory_count += count(rustix::process::chdir("."));
        file_count += count(open("file", OFlags::RDONLY, Mode::empty()).map(drop));
    }
    SigSet::from(Signal::SIGUSR1).thread_block().unwrap();
    println!("{directory_count} {file_count}");
}

/// Each thread has a working directory and a umask of its own.
pub fn run_threads_with_private_fs(round_count: usize) {
    let work = move |index: u32| {
        assert_eq!(unsafe { libc::unshare(libc::CLONE_FS) }, 0);
        let directory = format!("thread{index}");
        fs::create_dir(&directory).unwrap();
        std::env::set_current_dir(&directory).unwrap();
        rustix::process::umask(Mode::from_raw_mode(index));
        for _ in 0..round_count {
            File::create_new("file").unwrap().write_all(directory.as_bytes()).unwrap();
            assert_eq!(rustix::fs::stat("file").unwrap().st_mode & 0o777, 0o666 & !index);
            assert_eq!(fs::read_to_string(format!("../{directory}/file")).unwrap(), directory);
            assert_eq!(fs::read_to_string("/proc/thread-self/cwd/file").unwrap(), directory);
            fs::remove_file("file").unwrap();
            assert_eq!(File::open("file").unwrap_err().kind(), ErrorKind::NotFound);
        }
    };
    let threads: Vec<_> = (0..32).map(|index| thread::spawn(move || work(index))).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    println!("isolated");
}

/// Writes a script and executes it at once. This fails with `ETXTBSY` if the broker still has it
/// open for writing.
pub fn write_and_run(round_count: usize) {
    for _ in 0..round_count {
        let script =
            File::options().write(true).create(true).truncate(true).mode(0o755).open("script");
        script.unwrap().write_all(b"#!/bin/true\n").unwrap();
        assert!(Command::new("./script").status().unwrap().success());
    }
    println!("ran");
}
