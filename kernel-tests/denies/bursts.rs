//! Rapid system calls from few processes, for which the broker dedicates its workers.

use crate::support::{create_tree, for_each_broker_arm, scale_for_vm, split_words};

/// Each reader opens files in a tight loop, and then blocks in the open of a FIFO. The writer makes
/// no trapped system call until that loop has ended.
#[test]
fn a_burst_keeps_its_denies_and_can_end_in_a_blocking_open() {
    let round_count = scale_for_vm(600);
    for_each_broker_arm(|arm| {
        for (fifos, expected) in [("a", "resumed\n"), ("a b", "resumed\nresumed\n")] {
            let scratch = create_tree(&["file", ".env"]);
            let script = format!(
                r#"mkfifo {fifos}; exec 3>&1
                for fifo in {fifos}; do
                    {{
                        round=0
                        while [ $((round += 1)) -le {round_count} ]; do
                            true <file || echo refused >&3
                            true <.env && echo leaked >&3
                        done
                        echo ready; read line <$fifo; echo $line >&3
                    }} 2>/dev/null | {{ read line; echo resumed >$fifo; }} &
                done
                wait"#
            );
            let flags = split_words("--write . --deny .env --timeout 120s");
            assert_eq!(arm.run_shell(&scratch, &flags, &script).expect_success(), expected);
        }
    });
}
