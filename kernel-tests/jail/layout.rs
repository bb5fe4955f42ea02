//! The filesystem that a command sees: the baseline, the temporary directory, the home and the
//! standard streams.

use std::fs::File;
use std::io::{BufRead, BufReader};

use pinfold::Arm;

use crate::support::{
    CommandOutput, SECRET, Scratch, assert_contains_all, assert_enforced, assert_single_diagnostic,
    build_jailed_probe_with_args, build_unconfined_command, build_unconfined_probe, for_each_arm,
    get_pinfold_path, get_successful_attempts, has_landlock, install_program, path_to_str,
    run_on_arm, wrap_in_namespace,
};

#[test]
fn a_read_grant_under_tmp_is_not_made_writable_by_the_private_tmp() {
    let scratch = Scratch::new_in("/tmp");
    scratch.write_file("ws/src/main", "");
    for_each_arm(&[], |arm| {
        let refused =
            ["create out", "create ../out", "write src/main", "create src/new", "chmod src/main"];
        assert_enforced(
            &scratch,
            build_jailed_probe_with_args(arm, &scratch, &["--read=src"]),
            &["read src/main"],
            &refused,
        );
        let script = "cd \"${TMPDIR:-/tmp}\" && echo private >f && cat f";
        assert_eq!(arm.run_shell(&scratch, &["--read=src"], script).expect_success(), "private\n");
    });
}

#[test]
fn the_temporary_directory_is_private_unless_tmp_is_granted() {
    let (scratch, host_scratch) = (Scratch::new(), Scratch::new_in("/tmp"));
    let secret = host_scratch.path("outside/secret");
    for_each_arm(&[], |arm| {
        let temp_file = arm.run_shell(&scratch, &["--read=."], "mktemp").expect_success();
        assert!(!std::path::Path::new(temp_file.trim_end()).exists(), "{temp_file}");
        let script = format!("cat {0} && touch {0}", path_to_str(&secret));
        arm.run_shell(&scratch, &["--read=."], &script).expect_failure();
        assert_eq!(
            arm.run_shell(&scratch, &["--read=.", "--write=/tmp"], &script).expect_success(),
            SECRET
        );
    });
}

#[test]
fn the_hosts_shared_memory_is_inaccessible() {
    let (scratch, host_scratch) = (Scratch::new(), Scratch::new_in("/dev/shm"));
    let read = format!("read {}", path_to_str(&host_scratch.path("outside/secret")));
    for_each_arm(&[], |arm| {
        assert_enforced(
            &scratch,
            build_jailed_probe_with_args(arm, &scratch, &["--read=."]),
            &["list ."],
            &[&read],
        );
    });
}

#[test]
fn the_baseline_has_the_standard_devices_and_only_part_of_etc() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let allowed =
            ["write /dev/null", "read /dev/zero", "read /dev/urandom", "read /etc/passwd"];
        let refused = ["read /etc/debconf.conf", "list /sys/class", "list /sys/firmware"];
        assert_enforced(
            &scratch,
            build_jailed_probe_with_args(arm, &scratch, &["--read=."]),
            &allowed,
            &refused,
        );
    });
}

#[test]
fn without_the_baseline_only_granted_paths_are_accessible() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let flags = ["--no-system", "--read=/usr", "--read=/lib", "--read=/lib64", "--read=."];
        let refused = ["read /etc/passwd", "read /dev/zero"];
        assert_enforced(
            &scratch,
            build_jailed_probe_with_args(arm, &scratch, &flags),
            &["write /dev/null"],
            &refused,
        );
    });
}

#[test]
fn a_grant_on_the_root_gives_its_access_and_no_more() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let allowed = ["list /", "read ../outside/secret", "write /dev/null", "create new"];
        let jail = build_jailed_probe_with_args(arm, &scratch, &["--read=/", "--write=."]);
        assert_enforced(&scratch, jail, &allowed, &["write ../outside/secret", "create ../new"]);
    });
}

#[test]
fn running_pinfold_from_an_ungranted_home_exposes_none_of_it() {
    let scratch = Scratch::new();
    let installed = install_program(&scratch, get_pinfold_path(), "home/.cargo/bin/pinfold");
    scratch.write_file("home/.cargo/credentials", SECRET).write_file("home/.cargo/bin/other", "");
    for_each_arm(&[], |arm| {
        let mut jail = build_unconfined_command(&scratch, &installed);
        jail.args(build_jailed_probe_with_args(arm, &scratch, &["--read=."]).get_args());
        let refused =
            ["read ../home/.cargo/credentials", "read ../home/.cargo/bin/other", "list ../home"];
        assert_enforced(&scratch, jail, &["list ."], &refused);
    });
}

#[test]
fn symlinks_in_etc_expose_their_targets_but_not_the_siblings() {
    let scratch = Scratch::new();
    for (name, tree) in [("resolv.conf", "run"), ("ssl/certs/ca-certificates.crt", "trust")] {
        scratch
            .write_file(format!("{tree}/target"), "")
            .write_file(format!("{tree}/neighbour"), SECRET);
        scratch.create_symlink(format!("etc/{name}"), scratch.path(tree).join("target"));
    }
    let attempts = [
        "read /etc/ssl/certs/ca-certificates.crt",
        "read /etc/resolv.conf",
        "read ../run/neighbour",
        "read ../trust/neighbour",
    ];
    let run_with_custom_etc = |probe| {
        get_successful_attempts(
            wrap_in_namespace(&scratch, "mount --bind ../etc /etc", &probe),
            &attempts,
        )
    };
    run_on_arm(Arm::Bwrap, |_| {
        assert_eq!(run_with_custom_etc(build_unconfined_probe(&scratch)), attempts);
        for_each_arm(&[], |arm| {
            assert_eq!(
                run_with_custom_etc(build_jailed_probe_with_args(arm, &scratch, &["--net=on"])),
                attempts[..2]
            );
            assert_eq!(
                run_with_custom_etc(build_jailed_probe_with_args(arm, &scratch, &[])),
                attempts[..1]
            );
        });
    });
}

#[test]
fn a_submount_of_a_read_grant_is_visible_and_read_only() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/disk");
    let attempts = ["read disk/f", "write disk/f", "create disk/new", "chmod disk/f"];
    let mount = "mount -t tmpfs none disk; : >disk/f";
    let run_with_submount =
        |probe| get_successful_attempts(wrap_in_namespace(&scratch, mount, &probe), &attempts);
    run_on_arm(Arm::Bwrap, |_| {
        for_each_arm(&[], |arm| {
            assert_eq!(
                run_with_submount(build_jailed_probe_with_args(arm, &scratch, &["--read=."])),
                attempts[..1]
            );
            assert_eq!(
                run_with_submount(build_jailed_probe_with_args(arm, &scratch, &["--write=."])),
                attempts
            );
        });
    });
}

#[test]
fn dev_stdout_reaches_a_pipe_a_file_and_a_terminal() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let build_echo_command = || {
            let mut run = arm.build_command(&scratch, &["--read=.", "--write=/dev/stderr"]);
            run.args(["sh", "-c", "echo x >/dev/stdout"]);
            run
        };
        assert_eq!(CommandOutput::capture(&mut build_echo_command()).expect_success(), "x\n");

        CommandOutput::capture(
            build_echo_command().stdout(File::create(scratch.path("outside/log")).unwrap()),
        )
        .expect_success();
        assert_eq!(scratch.read("outside/log"), "x\n");

        let terminal = nix::pty::openpty(None, None).unwrap();
        CommandOutput::capture(build_echo_command().stdout(terminal.slave.try_clone().unwrap()))
            .expect_success();
        let first_line = BufReader::new(File::from(terminal.master)).lines().next();
        assert_eq!(first_line.unwrap().unwrap(), "x");
    });
}

#[test]
fn a_file_passed_for_reading_cannot_be_reopened_for_writing() {
    let scratch = Scratch::new();
    for_each_arm(&[pinfold::Guarantee::Landlock], |arm| {
        let run_with_file_stdin = |mut probe: std::process::Command| {
            probe.stdin(File::open(scratch.path("outside/secret")).unwrap());
            get_successful_attempts(probe, &["read /dev/stdin", "write /dev/stdin"])
        };
        assert_eq!(
            run_with_file_stdin(build_jailed_probe_with_args(arm, &scratch, &["--read=."])),
            ["read /dev/stdin"]
        );
        assert_eq!(run_with_file_stdin(build_unconfined_probe(&scratch)).len(), 2);
    });
}

#[test]
fn a_working_directory_with_no_grant_is_entered_with_one_notice() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let output = arm.run_shell(&scratch, &[], "pwd; ls 2>/dev/null || echo unlisted");
        assert_single_diagnostic(&output.stderr, &["--read ."]);
        assert_eq!(
            output.expect_success(),
            format!("{}\nunlisted\n", path_to_str(&scratch.workspace))
        );
    });
}

#[test]
fn relative_grants_start_at_the_callers_directory_and_not_at_the_commands() {
    let scratch = Scratch::new();
    scratch.write_file("ws/sub/f", "public");
    for_each_arm(&[], |arm| {
        let output = arm.run_shell(&scratch, &["--cwd=sub", "--read=sub/f"], "cat f");
        assert_eq!((&*output.stderr.clone(), &*output.expect_success()), ("", "public"));
    });
}

#[test]
fn python_locks_and_local_sockets_work_with_the_network_off() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let mut program = String::from("import socket\na, b = socket.socketpair()\n");
        let mut attempts = Vec::new();
        if arm.has_mounts() {
            program += "import multiprocessing\nmultiprocessing.Lock()\n";
            attempts.push("serve-loopback");
        }
        // Without the broker, an old kernel can only refuse all unix sockets.
        if has_landlock() {
            attempts.push("serve own.sock");
        }
        program += "a.send(b'x')\nprint(b.recv(1))";
        let mut run = arm.build_command(&scratch, &["--write=."]);
        assert_eq!(
            CommandOutput::capture(run.args(["python3", "-c", &program])).expect_success(),
            "b'x'\n"
        );
        assert_eq!(
            get_successful_attempts(
                build_jailed_probe_with_args(arm, &scratch, &["--write=."]),
                &attempts
            ),
            attempts
        );
    });
}

#[test]
fn a_write_to_the_home_reaches_the_host_or_fails() {
    let scripts = [
        ("echo new >>~/notes", "home/notes", true),
        ("echo new >~/out/f", "home/out/f", true),
        ("sed -i s/old/new/ ~/notes", "home/notes", false),
        ("rm -rf ~/out && mkdir ~/out && echo new >~/out/f", "home/out/f", false),
        ("echo new >~/other", "home/other", false),
    ];
    for_each_arm(&[], |arm| {
        for (script, name, succeeds) in scripts {
            let scratch = Scratch::new();
            scratch.write_file("home/notes", "old").create_dir("home/out");
            let output =
                arm.run_shell(&scratch, &["--read=.", "--write=~/notes", "--write=~/out"], script);
            let host_contents = std::fs::read_to_string(scratch.path(name)).unwrap_or_default();
            assert_eq!(host_contents.contains("new"), succeeds, "{script}: {output:#?}");
            if succeeds {
                output.expect_success()
            } else {
                output.expect_failure()
            };
        }
    });
}

#[test]
fn the_temporary_home_is_removed_without_following_its_symlinks() {
    let scratch = Scratch::new();
    scratch.write_file("home/out/kept", "kept").create_dir("tmp");
    run_on_arm(Arm::Landlock, |arm| {
        let mut run = arm.build_command(&scratch, &["--read=.", "--write=~/out"]);
        run.env("TMPDIR", scratch.path("tmp")).args(["sh", "-c", "cat ~/out/kept; echo $HOME"]);
        assert_contains_all(
            &CommandOutput::capture(&mut run).expect_success(),
            &[&format!("kept{}", path_to_str(&scratch.path("tmp")))],
        );
        assert_eq!(std::fs::read_dir(scratch.path("tmp")).unwrap().count(), 0);
        assert_eq!(scratch.read("home/out/kept"), "kept");
    });
}

#[test]
fn a_denied_working_directory_is_refused_with_its_rule() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/private/inner");
    for_each_arm(&[pinfold::Guarantee::Denies], |arm| {
        for cwd in ["--cwd=private", "--cwd=private/inner"] {
            let message = arm
                .run_shell(&scratch, &["--write=.", "--deny=private", cwd], "pwd")
                .expect_refusal();
            assert_single_diagnostic(&message, &["working directory", "deny", "--cwd"]);
            arm.run_shell(&scratch, &["--write=.", "--deny-write=private", cwd], "pwd")
                .expect_success();
        }
    });
}

#[test]
fn a_grant_on_a_terminal_of_the_host_reaches_it_or_is_refused() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let name = nix::unistd::ttyname(&terminal.slave).unwrap();
        let script = format!("echo x >{}", path_to_str(&name));
        let output =
            arm.run_shell(&scratch, &["--read=.", "--device", path_to_str(&name)], &script);
        if arm.has_mounts() {
            return assert_single_diagnostic(
                &output.expect_refusal(),
                &[path_to_str(&name), "--arm landlock"],
            );
        }
        output.expect_success();
        let first_line = BufReader::new(File::from(terminal.master)).lines().next();
        assert_eq!(first_line.unwrap().unwrap(), "x");
    });
}
