//! The probe mode that uses memory in one of several ways.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

/// `memory KIND MEBIBYTES MILLISECONDS` allocates the memory, keeps it for that time, and exits.
pub fn run(mode: &str, args: &[String]) -> bool {
    if mode != "memory" {
        return false;
    }
    let size = args[1].parse::<usize>().unwrap() << 20;
    let duration = Duration::from_millis(args[2].parse().unwrap());
    let create_memfd = || File::from(memfd_create("probe", MemfdFlags::empty()).unwrap());
    let temp_path = std::env::temp_dir().join("probe");
    let create_temp_file = || File::create_new(&temp_path).unwrap();
    match &*args[0] {
        "heap" => map_and_fill(size, libc::MAP_PRIVATE, None),
        "non-dumpable" => {
            unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
            map_and_fill(size, libc::MAP_PRIVATE, None);
            fork_children(3);
        }
        "processes" => {
            fork_children(3);
            map_and_fill(size / 4, libc::MAP_PRIVATE, None);
        }
        "forked" => {
            map_and_fill(size, libc::MAP_PRIVATE, None);
            fork_children(3);
        }
        "vforked" => {
            map_and_fill(size, libc::MAP_PRIVATE, None);
            start_process_in_same_address_space();
        }
        "exited-leader" => {
            std::thread::spawn(move || {
                map_and_fill(size, libc::MAP_PRIVATE, None);
                std::thread::sleep(duration);
                std::process::exit(0);
            });
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        }
        "shared" => map_and_fill(size, libc::MAP_SHARED, None),
        "memfd" => {
            fill_file(create_memfd(), size);
            fork_children(1);
        }
        "mapped-memfd" => map_and_fill(size, libc::MAP_SHARED, Some(&fill_file(create_memfd(), 0))),
        "closed-memfd" => map_and_fill(size, libc::MAP_SHARED, Some(&create_memfd())),
        "file" => {
            fill_file(create_temp_file(), size);
            fs::hard_link(&temp_path, temp_path.with_extension("link")).unwrap();
        }
        "mapped-file" => map_and_fill(size, libc::MAP_SHARED, Some(&create_temp_file())),
        "unlinked-file" => {
            let file = create_temp_file();
            fs::remove_file(&temp_path).unwrap();
            fill_file(file, size);
        }
        "unreadable-directory" => {
            fs::create_dir(&temp_path).unwrap();
            let file = File::create_new(temp_path.join("file")).unwrap();
            fs::set_permissions(&temp_path, fs::Permissions::from_mode(0o0)).unwrap();
            fill_file(file, size);
        }
        "system-v" => unsafe {
            let id = libc::shmget(libc::IPC_PRIVATE, size, 0o600);
            let address = libc::shmat(id, std::ptr::null(), 0);
            assert_ne!(address as isize, -1);
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            address.cast::<u8>().write_bytes(1, size);
        },
        kind => panic!("unknown kind of memory: {kind}"),
    }
    std::thread::sleep(duration);
    true
}

/// Writes `size` bytes to `file`, and leaves it open. Returns a second descriptor of it.
fn fill_file(mut file: File, size: usize) -> File {
    let mut chunk = Vec::new();
    io::repeat(1).take(1 << 20).read_to_end(&mut chunk).unwrap();
    (0..size >> 20).for_each(|_| file.write_all(&chunk).unwrap());
    std::mem::forget(file.try_clone().unwrap());
    file
}

fn map_and_fill(size: usize, sharing: i32, file: Option<&File>) {
    file.iter().for_each(|file| file.set_len(size as u64).unwrap());
    let flags = if file.is_some() { sharing } else { sharing | libc::MAP_ANONYMOUS };
    let (protection, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.map_or(-1, File::as_raw_fd));
    unsafe {
        let address = libc::mmap(std::ptr::null_mut(), size, protection, flags, fd, 0);
        assert_ne!(address, libc::MAP_FAILED);
        (0..size).step_by(4096).for_each(|offset| address.cast::<u8>().add(offset).write(1));
    }
}

/// Returns in the caller and in each child.
fn fork_children(child_count: usize) {
    for _ in 0..child_count {
        match unsafe { libc::fork() } {
            0 => return,
            pid => assert!(pid > 0),
        }
    }
}

/// The child sleeps until the jail ends.
fn start_process_in_same_address_space() {
    extern "C" fn sleep_in_child(_: *mut libc::c_void) -> libc::c_int {
        unsafe { libc::sleep(120) as libc::c_int }
    }
    let stack_top = vec![0u128; 4096].leak().as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::SIGCHLD;
    assert!(unsafe { libc::clone(sleep_in_child, stack_top, flags, std::ptr::null_mut()) } > 0);
}
