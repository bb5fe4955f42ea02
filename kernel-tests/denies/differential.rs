//! Differential tests: for allowed paths, the broker returns the same results as the kernel.

use proptest::prelude::Rng as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::{
    TYPICAL_DENY_FLAGS, build_jailed_probe, create_tree, for_each_broker_arm, get_call_results,
    scale_for_vm, verify_calls,
};

/// Generates random probe calls.
struct CallGenerator {
    random: TestRng,
    /// Whether every generated mode lets the owner list and search a directory.
    keep_listable: bool,
}

impl CallGenerator {
    fn choose(&mut self, choices: &[&str]) -> String {
        choices[self.random.next_u32() as usize % choices.len()].into()
    }

    /// `..` is always followed by a name, so no path resolves above its starting directory.
    fn generate_path(&mut self) -> String {
        let templates =
            ["N", "N", "N", "N", "N", "N/N", "N/N", "N/N/N", "N/", "N/.", "./N", "N//N/", "N/../N"];
        let template = self.choose(&templates);
        template
            .chars()
            .map(|character| {
                if character == 'N' { self.choose(&["a", "b", "c", "d"]) } else { character.into() }
            })
            .collect()
    }

    fn generate_open_flags(&mut self) -> String {
        let mut flags = self.choose(&["O_RDONLY", "O_WRONLY", "O_RDWR"]);
        let optional_flags = "O_CREAT O_CREAT O_CREAT O_EXCL O_TRUNC O_APPEND O_NOFOLLOW O_DIRECTORY O_CLOEXEC O_PATH O_TMPFILE";
        for _ in 0..self.random.next_u32() % 4 {
            flags = flags + "|" + &self.choose(&optional_flags.split(' ').collect::<Vec<_>>());
        }
        // The path may be a FIFO, whose open would block.
        flags + "|O_NONBLOCK"
    }

    fn generate_call(&mut self) -> String {
        let template = self.choose(&[
            "SYS_openat DIR PATH OPEN MODE >FD",
            "SYS_openat DIR PATH OPEN MODE >FD",
            "SYS_openat DIR PATH OPEN MODE >FD",
            "SYS_openat DIR PATH O_PATH >FD",
            "SYS_openat AT_FDCWD /proc/self/fd/FD OPEN MODE",
            "SYS_write FD text 4",
            "SYS_mkdirat DIR PATH MODE",
            "SYS_mkdirat DIR PATH 0o777",
            "SYS_mknodat DIR PATH KIND|MODE",
            "SYS_symlinkat PATH DIR PATH",
            "SYS_linkat DIR PATH DIR PATH LINK",
            "SYS_linkat AT_FDCWD /proc/self/fd/FD DIR PATH AT_SYMLINK_FOLLOW",
            "SYS_renameat2 DIR PATH DIR PATH RENAME",
            "SYS_renameat2 DIR PATH DIR PATH RENAME",
            "SYS_unlinkat DIR PATH 0",
            "SYS_unlinkat DIR PATH AT_REMOVEDIR",
            "SYS_truncate PATH 2",
            "SYS_fchmodat DIR PATH MODE",
            "SYS_fchmod FD MODE",
            "SYS_fchownat DIR PATH -1 -1 FOLLOW",
            "SYS_setxattr PATH user.a text 4 XATTR",
            "SYS_lsetxattr PATH user.a other 5 0",
            "SYS_fsetxattr FD user.a third 5 XATTR",
            "SYS_removexattr PATH user.a",
            "SYS_utimensat DIR PATH [1,2,3,4] FOLLOW",
            "SYS_utimensat FD 0 [5,6,7,8] 0",
            "SYS_umask MASK",
            "bind PATH",
            "list PATH",
        ]);
        let expand_placeholder = |word: &str| match word {
            "DIR" => self.choose(&["AT_FDCWD", "AT_FDCWD", "AT_FDCWD", "AT_FDCWD", "10", "11"]),
            "PATH" => self.generate_path(),
            "OPEN" => self.generate_open_flags(),
            "MODE" if self.keep_listable => self.choose(&["0o777", "0o755", "0o700", "0o500"]),
            "MODE" => {
                self.choose(&["0o777", "0o755", "0o700", "0o700", "0o644", "0o500", "0o300", "0"])
            }
            "MASK" => self.choose(&["0", "0o022", "0o077", "0o277"]),
            "KIND|MODE" => {
                self.choose(&["S_IFIFO|0o666", "S_IFREG|0o666", "0o600", "S_IFDIR|0o700"])
            }
            "LINK" => self.choose(&["0", "AT_SYMLINK_FOLLOW"]),
            "FOLLOW" => self.choose(&["0", "AT_SYMLINK_NOFOLLOW"]),
            "RENAME" => self.choose(&["0", "0", "RENAME_NOREPLACE", "RENAME_EXCHANGE"]),
            "XATTR" => self.choose(&["0", "XATTR_CREATE", "XATTR_REPLACE"]),
            _ => word
                .strip_suffix("FD")
                .filter(|rest| !rest.ends_with('_'))
                .map_or(word.into(), |rest| format!("{rest}{}", self.choose(&["10", "11", "12"]))),
        };
        format!("? {}", template.split(' ').map(expand_placeholder).collect::<Vec<_>>().join(" "))
    }
}

/// Returns `count` random sequences of calls, each of which runs in a new directory.
fn generate_sequences(seed: u8, count: usize, keep_listable: bool) -> Vec<String> {
    let mut generator = CallGenerator {
        random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
        keep_listable,
    };
    let mut calls = vec!["SYS_openat AT_FDCWD . O_PATH >20".to_owned()];
    for index in 0..count {
        calls.extend(["SYS_fchdir 20", "SYS_umask 0o022"].map(String::from));
        for directory in [&index.to_string(), "deep", "enough"] {
            calls.extend([format!("mkdir {directory}"), format!("cd {directory}")]);
        }
        calls.extend(["mkdir a", "write b", "SYS_openat AT_FDCWD a O_PATH >10"].map(String::from));
        calls.extend(["11", "12"].map(|fd| format!("SYS_openat AT_FDCWD b O_RDWR >{fd}")));
        calls.extend((0..60).map(|_| generator.generate_call()));
    }
    calls
}

#[test]
fn random_calls_give_the_same_results_and_tree() {
    verify_calls(
        &[".env"],
        TYPICAL_DENY_FLAGS,
        &generate_sequences(1, scale_for_vm(100).max(10), false),
    );
}

#[test]
fn random_calls_give_the_same_results_and_tree_under_a_deny_pattern() {
    // The broker refuses to move a directory that it cannot scan for matches, so keep all listable.
    verify_calls(
        &[".env"],
        "--write . --deny **/.env",
        &generate_sequences(2, scale_for_vm(50).max(5), true),
    );
}

#[test]
fn malformed_calls_give_the_same_errors() {
    let (long_name, long_path) = ("n".repeat(256), "d/".repeat(2048));
    let paths = [
        "",
        "0",
        "1",
        ".",
        "..",
        "dir/..",
        "dir/.",
        "file/",
        "file/x",
        "loop",
        "dangling/",
        &long_name,
        &long_path,
    ];
    let templates = [
        "SYS_openat 10 PATH O_RDONLY",
        "SYS_openat 10 PATH O_WRONLY|O_CREAT 0o600",
        "SYS_openat 10 PATH O_WRONLY|O_CREAT|O_EXCL 0o600",
        "SYS_openat 10 PATH O_RDONLY|O_CREAT|O_DIRECTORY 0o600",
        "SYS_openat 10 PATH O_RDONLY|O_TMPFILE 0o600",
        "SYS_mkdirat 10 PATH 0o700",
        "SYS_mknodat 10 PATH S_IFIFO|0o600",
        "SYS_symlinkat x 10 PATH",
        "SYS_symlinkat PATH 10 file",
        "SYS_linkat 10 file 10 PATH 0",
        "SYS_linkat 10 PATH 10 file 0",
        "SYS_renameat2 10 file 10 PATH RENAME_NOREPLACE",
        "SYS_renameat2 10 PATH 10 dir RENAME_NOREPLACE",
        "SYS_unlinkat 10 PATH AT_REMOVEDIR",
        "SYS_fchownat 10 PATH -1 -1 0",
        "SYS_fchownat 10 PATH -1 -1 AT_EMPTY_PATH",
        "SYS_utimensat 10 PATH 0 0",
    ];
    let literal_calls = [
        "SYS_openat 99 file O_RDONLY",
        "SYS_openat -5 file O_RDONLY",
        "SYS_openat 0 file O_RDONLY",
        "SYS_openat 99 /dev/null O_RDONLY",
        "SYS_openat 0x10000000a file 0x4000000000",
        "SYS_openat 10 file 0x40000000 0o7777777",
        "SYS_openat 10 odd-mode O_WRONLY|O_CREAT 0o7770644",
        "SYS_mkdirat 10 odd-dir 0o7771755",
        "SYS_unlinkat 10 file 0x1",
        "SYS_linkat 10 file 10 new 0x1",
        "SYS_renameat2 10 file 10 new 0x80",
        "SYS_renameat2 10 absent 10 new RENAME_NOREPLACE|RENAME_EXCHANGE",
        "SYS_fchownat 10 file -1 -1 0x1",
        "SYS_fchmod 99 0o600",
        "SYS_fchmod 10 0o700",
        "SYS_fchmod AT_FDCWD 0o700",
        "SYS_utimensat 10 file 1 0",
        "SYS_utimensat 10 file [0,2000000000,0,0] 0",
        "SYS_utimensat AT_FDCWD 0 0 0",
        "SYS_truncate top/in/file -1",
        "SYS_truncate top/in/dir 0",
        "SYS_setxattr top/in/file user.a 1 1 0",
        "SYS_setxattr top/in/file user.a x 70000 0",
        "SYS_setxattr top/in/file  x 1 0",
        "SYS_setxattr top/in/file user.a 0 0 0",
        "SYS_setxattr top/in/file user.a x 1 0x10",
    ];
    let expanded = templates
        .iter()
        .flat_map(|template| paths.map(|path| template.replace(" PATH", &format!(" {path}"))));
    let calls = expanded.chain(literal_calls.map(String::from)).map(|call| format!("? {call}"));
    let calls: Vec<_> =
        ["SYS_openat AT_FDCWD top/in O_PATH >10".into()].into_iter().chain(calls).collect();
    verify_calls(
        &["top/in/file", "top/in/dir/x", "top/in/loop -> loop", "top/in/dangling -> no/where"],
        TYPICAL_DENY_FLAGS,
        &calls,
    );
}

/// The broker implements `fchmodat2` even if the kernel lacks it.
#[test]
fn the_mode_of_a_symlink_cannot_be_changed() {
    for_each_broker_arm(|arm| {
        let calls = ["link", "file"]
            .map(|name| format!("SYS_fchmodat2 AT_FDCWD {name} 0o600 AT_SYMLINK_NOFOLLOW"));
        let scratch = create_tree(&["file", "link -> file"]);
        assert_eq!(
            get_call_results(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS), &calls),
            ["EOPNOTSUPP", "ok 0"]
        );
    });
}
