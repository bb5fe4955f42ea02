//! An absent write grant without a slash stays absent until the command creates it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;

use pinfold::{Child, Guarantee, Policy, Stdio};

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, SECRET, Scratch, build_unconfined_command,
    filter_events, for_each_arm, install_program, take_journal,
};

/// An unreadable parent, a readable one, and one with a deny, under which the broker performs
/// unrelated system calls too.
const PARENT_FLAGS: [&[&str]; 3] = [
    &["--read=input"],
    &["--read=."],
    &["--read=.", "--deny=key", "--write=../home", "--deny=~/key"],
];

fn create_scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_file("ws/input", "text\n").write_file("ws/key", SECRET);
    scratch
}

fn list_tree(scratch: &Scratch) -> String {
    CommandOutput::capture(
        build_unconfined_command(scratch, "sh")
            .args(["-c", "find . | sort | xargs stat -c '%n %F %a'"]),
    )
    .expect_success()
}

#[test]
fn scripts_give_the_same_output_and_tree_as_unconfined() {
    let cases: [(&[&str], &str); 9] = [
        (&["LICENSE"], "test ! -e LICENSE && cp input LICENSE && test -w LICENSE && cat LICENSE"),
        (&["b-1.2"], "mkdir b-1.2 && cd b-1.2 && mkdir -p x/y && echo a >x/f && mv x z && ls z"),
        (&["out"], "cat out; rm -f out; mkdir out/x/y; test -e out || echo absent"),
        (&["out"], "umask 077; set -C; echo a >out; (echo b >out) || echo c >>out; cat out"),
        (&["out"], "echo a >out; exec 3<out; rm out; test ! -e out && echo b >out; cat - out <&3"),
        (&["out"], "mkdir out; ln -s x out/l; rmdir out || rm -r out; echo file >out; cat out"),
        (&["out", "out.tmp"], "for v in 1 2; do echo $v >out.tmp; mv out.tmp out; done; cat out"),
        (&["a/b/log"], "mkdir -p a/b && echo a >a/b/log && chmod 600 a/b/log && cat a/b/log"),
        (&["out", "out/x/"], "mkdir -p out/x; echo a >out/f; echo b >/dev/stdout; cat out/f"),
    ];
    for (grants, script) in cases {
        let control = create_scratch();
        let expected =
            CommandOutput::capture(build_unconfined_command(&control, "sh").args(["-c", script]))
                .expect_success();
        for_each_arm(&[Guarantee::Denies], |arm| {
            for parent_flags in PARENT_FLAGS {
                let scratch = create_scratch();
                let grant_flags = grants.iter().flat_map(|grant| ["--write", grant]);
                let flags: Vec<_> = grant_flags.chain(parent_flags.iter().copied()).collect();
                let output = arm.run_shell(&scratch, &flags, script);
                let context = format!("{flags:?} {script}: {}", output.stderr);
                assert_eq!((output.code, &output.stdout), (Some(0), &expected), "{context}");
                assert_eq!(list_tree(&scratch), list_tree(&control), "{context}");
            }
        });
    }
}

#[test]
fn a_program_created_beneath_an_absent_grant_runs() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        for read_flag in ["--read=.", "--read=echo"] {
            let scratch = Scratch::new();
            install_program(&scratch, "/usr/bin/echo", "ws/echo");
            let script = "cp echo out/echo && out/echo ran";
            let output = arm.run_shell(&scratch, &["--write=out", read_flag], script);
            assert!(scratch.path("ws/out/echo").is_file(), "{output:?}");
            // Landlock alone cannot allow execution of a new inode in an ungranted directory.
            if arm.has_mounts() || read_flag == "--read=." {
                assert_eq!(output.expect_success(), "ran\n");
            }
        }
    });
}

#[test]
fn an_output_in_tmp_reaches_the_host() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        for path in [directory.path().join("out"), directory.path().with_extension("out")] {
            let (flag, script) =
                (format!("--write={}", path.display()), format!("echo a >{path:?}"));
            arm.run_shell(&Scratch::new(), &[&flag], &script).expect_success();
            assert_eq!(fs::read_to_string(&path).unwrap(), "a\n");
            fs::remove_file(path).unwrap();
        }
    });
}

#[test]
fn an_output_in_tmp_cannot_be_created_as_a_symlink_or_a_special_file() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let path = directory.path().with_extension("out");
        let flag = format!("--write={}", path.display());
        let script = format!("! ln -s target {path:?} && ! mkfifo {path:?} && echo a >{path:?}");
        arm.run_shell(&Scratch::new(), &[&flag], &script).expect_success();
        assert_eq!(fs::read_to_string(&path).unwrap(), "a\n");
        fs::remove_file(path).unwrap();
    });
}

#[test]
fn the_other_entries_of_the_parent_stay_inaccessible() {
    let attempts = [
        "cat sibling",
        "cat out/../sibling",
        "ls | grep sibling",
        "echo x >>sibling",
        "echo x >new",
        "mkdir new",
        "rm sibling",
        "mv sibling out/x",
        "mv sibling other",
        "mv out new",
        "ln sibling out/hard",
        "ln -s ../sibling out/l; cat out/l",
        "ln -s sibling other",
        "echo x >/dev/stdin",
    ];
    for attempt in attempts {
        let run_attempt = |create_shell: &dyn Fn(&Scratch) -> std::process::Command| {
            let scratch = Scratch::new();
            scratch.write_file("ws/sibling", SECRET).write_file("ws/input", "text");
            let mut shell = create_shell(&scratch);
            shell.stdin(fs::File::open(scratch.path("ws/input")).unwrap());
            (
                CommandOutput::capture(
                    shell.args(["-c", &format!("mkdir out || exit 125; {attempt}")]),
                ),
                scratch,
            )
        };
        run_attempt(&|scratch| build_unconfined_command(scratch, "sh")).0.expect_success();
        for_each_arm(&[Guarantee::Landlock, Guarantee::Denies], |arm| {
            for deny_flag in ["--write=out", "--deny=out/key"] {
                let (output, scratch) = run_attempt(&|scratch| {
                    let mut command =
                        arm.build_command(scratch, &["--write=out", "--write=other", deny_flag]);
                    command.arg("sh");
                    command
                });
                assert!(matches!(output.code, Some(1 | 2)), "{attempt} {deny_flag}: {output:?}");
                assert_eq!(
                    [scratch.read("ws/sibling"), scratch.read("ws/input")],
                    [SECRET, "text"]
                );
                assert!(!scratch.path("ws/new").exists());
            }
        });
    }
}

#[test]
fn a_deny_is_enforced_beneath_an_absent_grant() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        let script = "echo x >out/key; test ! -e out && echo x >out/f && ! mv out/f out/key";
        arm.run_shell(&scratch, &["--write=out", "--deny=out/key"], script).expect_success();
        assert!(scratch.path("ws/out/f").exists() && !scratch.path("ws/out/key").exists());
    });
}

#[test]
fn the_journal_names_each_new_inode_and_nothing_else() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        let script = "echo a >out; stat -c %i out; exec 3<out; rm out; mkdir out; stat -c %i out";
        let stdout = arm
            .run_shell(&scratch, &["--write=out", "--write=unused", JOURNAL_FLAG], script)
            .expect_success();
        let events = take_journal(&scratch);
        let path = scratch.path("ws/out");
        let pins = filter_events(&events, "fs.pinned").into_iter();
        let pins = pins.filter(|pin| pin["judged"].as_str().unwrap().contains("/ws/"));
        let inodes: Vec<_> = pins.map(|pin| pin["ino"].as_str().unwrap()).collect();
        assert_eq!(inodes, stdout.lines().collect::<Vec<_>>());
        assert_eq!(inodes[1], fs::metadata(&path).unwrap().ino().to_string());
        let created = filter_events(&events, "fs.created");
        assert!(
            created.len() == 2
                && created.iter().all(|line| line["judged"] == path.to_str().unwrap())
        );
    });
}

/// Spawns a shell that has started, and waits for one line of input to evaluate.
fn spawn_shell(arm: &AvailableArm, scratch: &Scratch, policy: Policy) -> Child {
    let mut shell = arm.create_sandbox(policy).command("sh");
    shell.args(["-c", "echo; read line; eval \"$line\""]).current_dir(&scratch.workspace);
    let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).fill_buf().unwrap(), b"\n");
    child
}

fn evaluate_line(mut child: Child, line: &str) -> bool {
    writeln!(child.stdin.as_mut().unwrap(), "{line}").unwrap();
    child.wait().unwrap().success()
}

#[test]
fn overlapping_runs_and_the_host_share_an_output() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        for read_grant in [".", "input"] {
            let scratch = create_scratch();
            let policy = || scratch.policy().read(read_grant).write("out").write("log");
            let [first, second] = [(); 2].map(|()| spawn_shell(arm, &scratch, policy()));
            scratch.write_file("ws/log", "host ");
            assert!(evaluate_line(first, "printf 'first ' >>log && printf a >out/f"));
            assert!(evaluate_line(
                second,
                "printf second >>log && mkdir -p out && printf b >>out/f"
            ));
            assert_eq!(
                [scratch.read("ws/log"), scratch.read("ws/out/f")],
                ["host first second", "ab"]
            );
        }
    });
}

#[test]
fn a_symlink_created_during_the_run_grants_nothing() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        for (grant, target, path) in [
            ("out", "../outside", "out/secret"),
            ("out", "../outside/secret", "out"),
            ("out/secret", "../outside", "out/secret"),
            ("out", "key", "out"),
        ] {
            for read_grant in [".", "input"] {
                let scratch = create_scratch();
                let shell =
                    spawn_shell(arm, &scratch, scratch.policy().read(read_grant).write(grant));
                scratch.create_symlink("ws/out", target);
                assert!(!evaluate_line(shell, &format!("echo x >{path}")));
                assert_eq!(scratch.read(format!("ws/{path}")), SECRET);
            }
        }
    });
}

#[test]
fn nothing_exists_on_the_host_during_or_after_a_killed_run() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        let get_mtime = || fs::metadata(&scratch.workspace).unwrap().modified().unwrap();
        let initial_mtime = get_mtime();
        let mut command = arm.build_command(&scratch, &["--write=out", "--write=a/b.txt"]);
        command.args(["sh", "-c", "echo; exec sleep 600"]).stdout(std::process::Stdio::piped());
        let mut launcher = command.spawn().unwrap();
        let mut stdout = launcher.stdout.take().unwrap();
        stdout.read_exact(&mut [0]).unwrap();
        assert_eq!(fs::read_dir(&scratch.workspace).unwrap().count(), 0);
        launcher.kill().unwrap();
        launcher.wait().unwrap();
        assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
        assert_eq!(
            (fs::read_dir(&scratch.workspace).unwrap().count(), get_mtime()),
            (0, initial_mtime)
        );
    });
}
