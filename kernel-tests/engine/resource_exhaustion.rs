//! When a host resource is exhausted, the error names it, and no process or temporary file remains.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;

use pinfold::Journal;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::sigkill::assert_clean;
use crate::support::{
    CommandOutput, SandboxFixture, Scratch, assert_no_surviving_processes, check_user_namespaces,
    expect_stdout, for_each_sandbox, is_in_vm, is_root, list_open_fds, list_own_children,
    read_journal, run_isolated, run_isolated_with_mounts, scale_for_vm, wrap_command,
};

const SCRIPT: &str = "{ read line <../outside/secret && echo $line >leak; } 2>&-; echo ran";

#[test]
fn a_command_whose_pins_cannot_be_journaled_does_not_start() {
    run_isolated_with_mounts(|| {
        for_each_sandbox(|fixture| {
            let disk = fixture.scratch.create_dir("disk").path("disk");
            mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
            let journal = disk.join("journal");
            let fixture =
                fixture.map_sandbox(|sandbox| sandbox.journal(Journal::open(&journal).unwrap()));
            // Each iteration frees one more page, so that the disk fills at a different point of a
            // run.
            for free_page_count in 0..=scale_for_vm(5) as u64 {
                let mut filler = File::create(disk.join("filler")).unwrap();
                assert!(filler.write_all(&vec![0; 2 << 20]).is_err());
                filler.set_len(filler.metadata().unwrap().len() - free_page_count * 4096).unwrap();
                let mut runs =
                    std::iter::repeat_with(|| fixture.shell_command("echo >>runs").status());
                let error = runs.find_map(Result::err).unwrap();
                assert_eq!(error.kind(), ErrorKind::StorageFull, "{error}");
                assert!(error.to_string().contains("journal"), "{error}");
                assert_eq!(list_own_children(), []);

                filler.set_len(0).unwrap();
                expect_stdout(fixture.shell_command("echo >>runs").output());
                let exec_count =
                    read_journal(&journal).iter().filter(|event| event["event"] == "exec").count();
                assert!(fixture.scratch.read("ws/runs").len() <= exec_count);
            }
            assert_clean(&fixture.scratch);
            unmount(&disk, UnmountFlags::DETACH).unwrap();
        });
    });
}

#[test]
fn an_engine_without_free_descriptors_gets_an_error_and_recovers() {
    run_isolated(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(200), maximum: Some(200) }).unwrap();
        let initial_fds = list_open_fds();
        for_each_sandbox(|fixture| {
            let journal = Journal::open(fixture.scratch.path("journal")).unwrap();
            let grants = fixture.scratch.policy().write(".").write("../output/").freeze().unwrap();
            let fixture =
                fixture.map_sandbox(|sandbox| sandbox.with_grants(grants).journal(journal));
            let mut open_files: Vec<_> =
                std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            while let Err(error) = fixture.shell_command(SCRIPT).output() {
                assert!(error.to_string().contains("open files"), "{error}");
                assert!(open_files.pop().is_some(), "{error}");
            }
            drop(open_files);
            assert_eq!(expect_stdout(fixture.shell_command(SCRIPT).output()), "ran\n");
            assert_clean(&fixture.scratch);
        });
        assert_eq!(list_open_fds(), initial_fds);
    });
}

/// Raises a limit from `initial_limit` until `pinfold run` succeeds. Asserts that each earlier
/// refusal contains one of `fragments`.
fn raise_limit_until_success(
    fixture: &SandboxFixture,
    initial_limit: usize,
    fragments: &[&str],
    apply_limit: impl Fn(usize, &Command) -> Command,
) {
    let flags = ["--write=.", "--write=../output/", "--deny=.env", "--journal=../journal"];
    let mut run = fixture.arm.build_command(&fixture.scratch, &flags);
    run.args(["sh", "-c", SCRIPT]);
    for limit in (initial_limit..200).step_by(if is_in_vm() { 4 } else { 1 }) {
        let output =
            CommandOutput::capture(apply_limit(limit, &run).env("TMPDIR", std::env::temp_dir()));
        println!("{limit}: {output:?}");
        assert_clean(&fixture.scratch);
        if output.stdout == "ran\n" {
            return assert!(limit > initial_limit, "the limit had no effect");
        }
        let message = output.expect_refusal();
        assert!(fragments.iter().any(|fragment| message.contains(fragment)), "{message}");
    }
    panic!("the command was refused at every limit");
}

#[test]
fn too_few_descriptors_for_a_jail_is_a_clear_refusal() {
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            raise_limit_until_success(&fixture, 4, &["open files", "ulimit -n"], |limit, run| {
                wrap_command(&fixture.scratch, &["prlimit", &format!("--nofile={limit}")], run)
            });
        });
    });
}

#[test]
fn too_few_processes_for_a_jail_is_a_clear_refusal() {
    const NOBODY: u32 = 65534;
    if !check_user_namespaces() {
        return;
    }
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            // `RLIMIT_NPROC` does not apply to root, and in a new user namespace the count starts
            // at zero.
            let mut wrapper = vec!["unshare", "--map-current-user", "prlimit"];
            if is_root() {
                let directories =
                    [&fixture.scratch.root, &fixture.scratch.workspace, &std::env::temp_dir()];
                directories
                    .iter()
                    .for_each(|directory| chown(directory, Some(NOBODY), Some(NOBODY)).unwrap());
                chown(std::env::temp_dir().join(".."), Some(NOBODY), None).unwrap();
                wrapper
                    .splice(..0, ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
            }
            raise_limit_until_success(&fixture, 1, &["processes"], |limit, run| {
                wrap_command(
                    &fixture.scratch,
                    &[&wrapper[..], &[&format!("--nproc={limit}")]].concat(),
                    run,
                )
            });
        });
    });
}

#[test]
fn too_few_namespaces_for_a_jail_is_a_clear_refusal() {
    // These limits belong to the test's own user namespace.
    const LIMIT: &str = "echo $1 >/proc/sys/user/max_$0_namespaces && shift && exec \"$@\"";
    if !check_user_namespaces() {
        return;
    }
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            for kind in ["user", "mnt", "pid", "net"].iter().filter(|_| fixture.arm.has_mounts()) {
                raise_limit_until_success(&fixture, 0, &["namespace"], |limit, run| {
                    let limit = (limit * 100).to_string();
                    wrap_command(
                        &fixture.scratch,
                        &["unshare", "-Ur", "sh", "-c", LIMIT, kind, &limit],
                        run,
                    )
                });
            }
        });
    });
}

/// Creates mounts under `directory` until this mount namespace reaches `fs.mount-max`. Doubles the
/// mount tree while it fits, then adds smaller copies.
fn fill_with_mounts(directory: &Path) {
    let get_level_path = |depth: usize| directory.join(depth.to_string());
    let bind = |from: &Path, to: &Path| {
        fs::create_dir_all(to).unwrap();
        mount_bind_recursive(from, to).is_ok()
    };
    mount("tmpfs", directory, "tmpfs", MountFlags::empty(), None).unwrap();
    fs::create_dir(get_level_path(0)).unwrap();
    let double = |&level: &usize| {
        ["a", "b"]
            .iter()
            .all(|half| bind(&get_level_path(level), &get_level_path(level + 1).join(half)))
    };
    let depth = (0..).take_while(double).count();
    for level in (0..=depth).rev() {
        (0..)
            .take_while(|copy| {
                bind(&get_level_path(level), &directory.join(format!("{level}.{copy}")))
            })
            .for_each(drop);
    }
}

#[test]
fn too_few_mounts_for_a_jail_is_a_clear_refusal() {
    run_isolated_with_mounts(|| {
        let filler = Scratch::new();
        fill_with_mounts(&filler.workspace);
        let run = |fixture: &SandboxFixture| {
            let flags = ["--write=.", "--write=../output/", "--journal=../journal"];
            let mut run = fixture.arm.build_command(&fixture.scratch, &flags);
            let output =
                CommandOutput::capture(run.args(["sh", "-c", SCRIPT]).env("TMPDIR", &filler.home));
            assert_no_surviving_processes();
            assert!(!fixture.scratch.path("ws/leak").exists());
            read_journal(fixture.scratch.path("journal"));
            output
        };
        for_each_sandbox(|fixture| match fixture.arm.has_mounts() {
            true => assert!(run(&fixture).expect_refusal().contains("mount-max")),
            false => assert_eq!(run(&fixture).expect_success(), "ran\n"),
        });
        unmount(&filler.workspace, UnmountFlags::DETACH).unwrap();
        for_each_sandbox(|fixture| assert_eq!(run(&fixture).expect_success(), "ran\n"));
    });
}
