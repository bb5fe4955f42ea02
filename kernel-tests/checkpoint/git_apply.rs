//! Changes that `git apply` cannot make must not keep it from applying the rest of a diff.

use super::fixture::{CheckpointFixture, with_one_fixture};
use crate::support::{build_unconfined_command, report_skip};

#[test]
fn patches_that_git_would_reject_are_commented_out() {
    let scripts = [
        "echo x | tee GIT~1 '.git ' '.git.:stream' 'a\\.git'",
        "for name in .gitmodules GITMOD~1 gi7eba~9; do ln -s x $name; done",
        "rm binary; mkdir binary; echo x >binary/file",
        "rm -r with-binary; echo x >with-binary",
        "rm -r with-empty; echo x >with-empty",
        "rm fifo; echo x >fifo",
        "rm binary; mkdir binary; mv with-text/file binary; rmdir with-text; echo x >with-text",
    ];
    with_one_fixture(|template| {
        if build_unconfined_command(&template.scratch, "git").arg("--version").output().is_err() {
            return report_skip("git is not installed");
        }
        for script in scripts {
            let fixture = CheckpointFixture::new(&template.arm);
            fixture.run_on_host(
                "mkdir -p with-binary with-empty/empty with-text control; mkfifo fifo; \
                 printf 'a\\0' | tee binary >with-binary/file; \
                 echo text | tee control/file >with-text/file; cp -a . ../copy",
            );
            let script = format!("{script}; rm -r control; echo applied >control");
            fixture.record_script(&[], &script).expect_success();
            let patch = fixture.run_pinfold(&["diff"]).expect_success();
            assert!(patch.contains("\n# +x\n"), "{script}: {patch}");
            fixture.scratch.write_file("patch", patch);
            let output = fixture.run_on_host("cd ../copy; git apply ../patch; cat control");
            assert_eq!(output, "applied\n", "{script}");
        }
    });
}
