//! A write grant on `/` opens only the granted devices.

use std::fs;
use std::os::fd::AsRawFd;

use crate::support::{
    ProbeSession, build_jailed_probe, build_unconfined_probe, create_tree, for_each_broker_arm,
    get_call_results, is_in_vm, is_root,
};

#[test]
fn a_write_grant_on_the_root_does_not_open_another_terminal() {
    let [other_pty, own_pty] = [(); 2].map(|()| nix::pty::openpty(None, None).unwrap());
    let path = fs::read_link(format!("/proc/self/fd/{}", other_pty.slave.as_raw_fd())).unwrap();
    let open = |flags| format!("SYS_openat AT_FDCWD {} {flags}|O_NOCTTY", path.display());
    let (scratch, opens) = (create_tree(&[]), [open("O_RDONLY"), open("O_WRONLY")]);
    assert!(
        get_call_results(build_unconfined_probe(&scratch), &opens)
            .iter()
            .all(|result| result.starts_with("ok"))
    );
    for_each_broker_arm(|arm| {
        for flags in ["--write /", "--write / --deny .env"] {
            let mut command = build_jailed_probe(arm, &scratch, flags);
            command.stderr(own_pty.slave.try_clone().unwrap());
            let mut session = ProbeSession::start(command);
            for call in &opens {
                let result = session.call(call);
                assert!(matches!(&*result, "EACCES" | "ENOENT"), "{flags}: {call}: {result}");
            }
            if !arm.has_mounts() {
                session.expect_success(&format!("{} >10", open("O_PATH")));
                session.expect_refusal("append /proc/self/fd/10");
            }
            // A test may modify `/` only in a VM. A new entry there has no Landlock rule of its
            // own.
            if is_root() && is_in_vm() {
                let calls = ["mkdir DIR", "write DIR/file", "unlink DIR/file", "rmdir DIR"];
                for call in calls {
                    session.expect_success(&call.replace("DIR", "/pinfold-test-new"));
                }
            }
            for path in ["/dev/null", "/dev/zero", "/dev/stderr", "file", "../outside/new"] {
                session.expect_success(&format!("write {path}"));
            }
        }
        if !arm.has_mounts() {
            let flags = format!("--write / --device {}", path.display());
            ProbeSession::start(build_jailed_probe(arm, &scratch, &flags))
                .expect_success(&opens[0]);
        }
    });
}
