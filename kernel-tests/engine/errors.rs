//! Each cause of a failed spawn has its own `Error` variant.

use std::assert_matches;
use std::io::ErrorKind;

use pinfold::{Error, Refusal, Sandbox};

use crate::support::{expect_stdout, for_each_sandbox};

#[test]
fn a_missing_program_is_distinguished_from_exit_127() {
    for_each_sandbox(|fixture| {
        for program in ["no-such-program", "./no-such-program", ""] {
            let error = fixture.command(program).status().unwrap_err();
            assert_matches!(error, Error::NotFound { .. });
            assert_eq!(std::io::Error::from(error).kind(), ErrorKind::NotFound);
        }
        assert_eq!(fixture.shell_command("exit 127").status().unwrap().code(), Some(127));
    });
}

#[test]
fn a_program_that_cannot_run_is_named() {
    for_each_sandbox(|fixture| {
        let setup_script =
            "echo text >plain; echo '#!/no/such' >orphan; chmod +x orphan; mkdir directory";
        expect_stdout(fixture.shell_command(setup_script).output());
        for program in ["plain", "orphan", "directory"] {
            let error = fixture.command(&format!("./{program}")).status().unwrap_err();
            assert_matches!(error, Error::CannotRun { .. });
            assert!(error.to_string().contains(program), "{error}");
        }
    });
}

#[test]
fn a_grant_replaced_by_a_symlink_is_refused() {
    for_each_sandbox(|fixture| {
        let grants = fixture.scratch.create_dir("ws/data").policy().read("data").freeze().unwrap();
        let reader = fixture.sandbox.with_grants(grants);
        assert!(reader.command("true").current_dir("/").status().unwrap().success());
        expect_stdout(fixture.shell_command("rmdir data; ln -s ../outside data").output());
        let error = reader.command("true").current_dir("/").status().unwrap_err();
        assert_matches!(error, Error::Refused(Refusal::Escapes { .. }));
    });
}

#[test]
fn a_missing_working_directory_is_named() {
    for_each_sandbox(|fixture| {
        let error = fixture
            .shell_command("true")
            .current_dir(fixture.scratch.path("ws/gone"))
            .status()
            .unwrap_err();
        assert_matches!(error, Error::Os { .. });
        assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains("ws/gone"));
    });
}

#[test]
fn nul_bytes_and_invalid_descriptors_or_signals_are_invalid_input() {
    for_each_sandbox(|fixture| {
        let open_dev_null =
            || std::os::fd::OwnedFd::from(std::fs::File::open("/dev/null").unwrap());
        let errors = [
            fixture.shell_command("true").arg("a\0b").status(),
            fixture.shell_command("true").env("A", "a\0b").status(),
            fixture.shell_command("true").fd(-1, open_dev_null()).status(),
            (3..250)
                .fold(&mut fixture.shell_command("true"), |command, number| {
                    command.fd(number, open_dev_null())
                })
                .status(),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        }
        let mut at_limit = fixture.shell_command("true");
        expect_stdout(
            (3..249)
                .fold(&mut at_limit, |command, number| command.fd(number, open_dev_null()))
                .output(),
        );
        let child = fixture.shell_command("true").spawn().unwrap();
        assert_eq!(child.signal(-1).unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn the_error_for_a_missing_stage_suggests_init_and_helper() {
    for_each_sandbox(|fixture| {
        let grants = fixture.scratch.policy().freeze().unwrap();
        let sandbox = Sandbox::new(grants).arm(fixture.arm.kind);
        let sandbox = fixture.arm.missing.iter().copied().fold(sandbox, Sandbox::allow_missing);
        let error = sandbox.command("true").status().unwrap_err();
        let message = error.to_string();
        assert_matches!(error, Error::Host(_));
        assert!(message.contains("pinfold::init()") && message.contains("helper"), "{message}");
    });
}

#[test]
fn a_helper_that_is_not_a_stage_is_an_error_and_runs_nothing() {
    for helper in ["/usr/bin/true", "/no/such/helper"] {
        for_each_sandbox(|fixture| {
            let fixture = fixture.map_sandbox(|sandbox| sandbox.helper(helper));
            let error = fixture.shell_command("touch ran").status().unwrap_err();
            assert!(error.to_string().contains("helper"), "{error}");
            assert!(!fixture.scratch.path("ws/ran").exists());
        });
    }
}

#[test]
fn each_front_end_renders_a_remedy_in_its_own_syntax() {
    use pinfold::{Access, Remedy, Syntax};
    for_each_sandbox(|fixture| {
        let grants = fixture.scratch.policy().read("data").freeze().unwrap();
        expect_stdout(fixture.shell_command("ln -s ../outside data").output());
        let error = fixture.sandbox.with_grants(grants).command("true").status().unwrap_err();
        let target = fixture.scratch.path("outside");
        assert_eq!(error.error_kind().name(), "refused");
        assert_eq!(error.path(), Some(&*fixture.scratch.path("ws/data")));
        assert_eq!(error.hints()[0].remedy, Some(Remedy::Grant(Access::Read, target.clone())));
        assert!(error.to_string().ends_with(&format!(": Policy::read({target:?})")), "{error}");
        let flag = format!(": --read {}", target.display());
        assert!(error.render(Syntax::CommandLine).ends_with(&flag), "{error}");
    });
}

#[test]
fn the_operation_path_and_source_survive_conversion_to_io_error() {
    for_each_sandbox(|fixture| {
        let directory = fixture.scratch.path("ws/absent");
        let error = fixture.command("true").current_dir(&directory).status().unwrap_err();
        let error: Error = std::io::Error::from(error).downcast().unwrap();
        assert_eq!(error.operation(), Some("enter the working directory"));
        assert_eq!(error.path(), Some(&*directory));
        let source = std::error::Error::source(&error).unwrap();
        let errno = source.downcast_ref::<std::io::Error>().unwrap().raw_os_error();
        assert_eq!(errno, Some(libc::ENOENT));
    });
}
