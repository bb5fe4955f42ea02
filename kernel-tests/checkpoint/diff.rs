//! The output of `pinfold diff`.

use super::fixture::{CheckpointFixture, with_one_fixture};
use super::property::take_seeds;
use super::snapshot::{Snapshot, take_snapshot};
use crate::support::report_skip;
use crate::support::{CommandOutput, build_unconfined_command};

#[test]
fn each_format_shows_each_kind_of_change() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("umask 022; seq 9 >edited; echo x | tee deleted old script retyped; printf 'a\\0' >binary");
        let script = "sed -i s/5/five/ edited; rm deleted retyped; mv old new; chmod 755 script; \
                      printf 'ab\\0' >binary; mkdir .git; printf new >.git/HEAD; ln -s new retyped";
        fixture.record_script(&[], script).expect_success();
        assert_eq!(
            fixture.run_pinfold(&["diff", "--name-status"]).expect_success(),
            "A\t.git\nA\t.git/HEAD\nM\tbinary\nD\tdeleted\nM\tedited\nR100\told\tnew\nT\tretyped\nM\tscript\n"
        );
        assert_eq!(
            fixture.run_pinfold(&["diff", "--stat", "--", "edited", "binary"]).expect_success(),
            " binary | Bin\n edited |   2 +-\n 2 paths changed, 1 insertion(+), 1 deletion(-)\n"
        );
        let expected = "\
# .git: directory created
# diff --git a/.git/HEAD b/.git/HEAD
# new file mode 100644
# --- /dev/null
# +++ b/.git/HEAD
# @@ -0,0 +1 @@
# +new
# \\ No newline at end of file
# binary: binary file, 2 bytes -> 3 bytes
diff --git a/edited b/edited
--- a/edited
+++ b/edited
@@ -2,7 +2,7 @@
 2
 3
 4
-5
+five
 6
 7
 8
diff --git a/old b/new
similarity index 100%
rename from old
rename to new
diff --git a/script b/script
old mode 100644
new mode 100755
";
        let paths = ["diff", "--", ".git", "binary", "edited", "old", "new", "script"];
        assert_eq!(fixture.run_pinfold(&paths).expect_success(), expected);
    });
}

#[test]
fn coloured_output_escapes_names_and_contents() {
    with_one_fixture(|fixture| {
        fixture
            .record_script(&[], "printf '\\033[2J\\tx\\n' >\"$(printf 'a\\033[2J\\nb')\"")
            .expect_success();
        let output = fixture.run_pinfold(&["diff", "--color=always"]).expect_success();
        assert!(
            output.contains("+++ \"b/a\\033[2J\\nb\"")
                && output.contains("\x1b[32m+\\x1b[2J\tx\x1b[m\n"),
            "{output}"
        );
        for format in ["--color=always", "--stat", "--name-status", "--json"] {
            assert!(
                !fixture.run_pinfold(&["diff", format]).expect_success().contains("\x1b[2J"),
                "{format}"
            );
        }
    });
}

#[test]
fn a_diff_shows_the_runs_own_contents_after_later_runs_and_rollbacks() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo original | tee file deleted");
        fixture.record_script(&[], "echo first >file; rm deleted").expect_success();
        let (id, expected) =
            (fixture.get_latest_id(), fixture.run_pinfold(&["diff"]).expect_success());
        assert!(expected.contains("-original\n+first\n"), "{expected}");
        fixture.record_script(&[], "echo second >file").expect_success();
        for _ in 0..2 {
            assert_eq!(fixture.run_pinfold(&["diff", &id]).expect_success(), expected);
            fixture.run_pinfold(&["rollback"]).expect_success();
        }
        assert_eq!(fixture.run_pinfold(&["diff", &id]).expect_success(), expected);

        fixture.record_script(&[], "echo run >file").expect_success();
        fixture.run_on_host("echo edited >file");
        assert_eq!(
            fixture.run_pinfold(&["diff"]).expect_success(),
            "# file: changed again since the run, 9 bytes -> 4 bytes\n"
        );
    });
}

/// What git tracks: the contents and executable bit of files, and the targets of symlinks.
fn extract_git_state(snapshot: Snapshot) -> Vec<String> {
    let tracked = snapshot
        .into_iter()
        .filter(|(_, node)| node.contents.is_some() || node.symlink_target.is_some());
    tracked
        .map(|(path, node)| {
            format!(
                "{path:?} {:o} {:?} {:?}",
                node.mode & 0o100,
                node.contents,
                node.symlink_target
            )
        })
        .collect()
}

#[test]
fn the_plain_output_applies_with_git_apply() {
    with_one_fixture(|template| {
        if build_unconfined_command(&template.scratch, "git").arg("--version").output().is_err() {
            return report_skip("git is not installed");
        }
        for seed in take_seeds(&mut 600_000, 12) {
            let fixture = CheckpointFixture::new(&template.arm);
            fixture.populate(seed);
            fixture.run_on_host(
                "chmod -R u+rwX .; find . -mindepth 1 -type p -delete -o -type d -empty -delete; cp -a --no-preserve=links . ../copy",
            );
            let probe = crate::support::get_probe_path().display().to_string();
            // A patch cannot express binary contents or special files.
            let script = format!(
                "{probe} workload {} 60; chmod -R u+rwX .; find . -type p -delete -o -type s -delete; \
                 LC_ALL=C grep -rlZaP '\\x00' . | xargs -0 rm -f",
                seed + 1
            );
            fixture.record_script(&[&format!("--read={probe}")], &script).expect_success();
            let patch = fixture.build_pinfold(&["diff"]).output().unwrap().stdout;
            fixture.scratch.write_file("patch", patch);
            let mut apply = build_unconfined_command(&fixture.scratch, "git");
            let applied = CommandOutput::capture(
                apply.current_dir(fixture.scratch.path("copy")).args(["apply", "../patch"]),
            );
            assert_eq!(applied.code, Some(0), "seed {seed}: {applied:#?}");
            let patched = take_snapshot(&fixture.scratch.path("copy"));
            assert_eq!(
                extract_git_state(patched),
                extract_git_state(fixture.snapshot()),
                "seed {seed}"
            );
        }
    });
}
