//! Grants that leave `/proc` through a magic link.

use crate::support::{SECRET, Scratch, for_each_arm, read_journal};

#[test]
fn a_grant_through_a_magic_link_is_refused_like_one_through_a_symlink() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let outside = scratch.path("outside").to_str().unwrap().to_owned();
        scratch.create_dir("ws/data");
        for (grant, target) in [
            (format!("--read=/proc/self/root{outside}"), &*outside),
            (format!("--write=/proc/thread-self/root{outside}"), &outside),
            ("--read=/proc/self/cwd/data".into(), "ws/data"),
        ] {
            let message =
                arm.run_shell(&scratch, &[&grant, "--journal=../journal"], "true").expect_refusal();
            assert!(message.contains("fs.path_mismatch") && message.contains(target), "{message}");
        }
        let events = read_journal(scratch.path("journal"));
        assert_eq!(events.iter().filter(|event| event["event"] == "fs.path_mismatch").count(), 3);

        let alias = format!("--read=/proc/self/root{outside}");
        let flags = [&alias, "--read=../outside", "--read=/proc/self/status"];
        assert_eq!(
            arm.run_shell(&scratch, &flags, &format!("cat {outside}/secret")).expect_success(),
            SECRET
        );
    });
}
