//! Shell scripts give the same results unconfined and under a deny, while children exit and a timer
//! fires.
//!
//! The shell itself, whose handlers lack `SA_RESTART`, expands the globs and changes directory.
//! It opens no file while signals arrive: that system call is trapped, and can fail with `EINTR`.

use proptest::prelude::Rng as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::{
    CommandOutput, Scratch, build_unconfined_command, create_tree, for_each_broker_arm,
    scale_for_vm, snapshot_tree, split_words,
};

const DIRECTORY_COUNT: u32 = 40;

/// Sends `SIGALRM` to the shell until the shell exits. It writes to no inherited pipe.
const START_TIMER: &str = "trap : ALRM; top=$PWD
(exec > /dev/null 2>&1; while kill -ALRM $$; do sleep 0.003; done) &";

/// make blocks `SIGCHLD` or restarts its system calls, so the parallel jobs cannot interrupt it.
const MAKEFILE: &str = "all: $(patsubst %.c,%.o,$(wildcard *.c))\n%.o: %.c\n\t@cp $< $@\n";

/// `A` and `B` are directories, and `N` is a number that no other step has.
const STEPS: [&str; 9] = [
    "set -- g/*/*.c; echo $#",
    "echo g/*/*.o g/*/d*/",
    "cd A && echo * && cd ../..",
    "for dir in g/*/; do cd $dir && cd $top || echo failed; done",
    "cp A/a.c B/N.c",
    "cp -R A B/dN",
    "mv A/a.c B/N.c && cp B/N.c A/a.c",
    "mkdir -p A/dN/x && mv A/dN B",
    "make -s -j3 -C A -f $top/Makefile",
];

fn generate_script(seed: u8, step_count: usize) -> String {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let mut script = String::from(START_TIMER);
    for index in 0..step_count {
        let mut choose = |count: u32| random.next_u32() % count;
        // Every kind of step occurs at least once.
        let step = STEPS.get(index).unwrap_or(&STEPS[choose(STEPS.len() as u32) as usize]);
        let source = choose(DIRECTORY_COUNT);
        let target = (source + 1 + choose(DIRECTORY_COUNT - 1)) % DIRECTORY_COUNT;
        let step = step
            .replace('A', &format!("g/{source}"))
            .replace('B', &format!("g/{target}"))
            .replace('N', &index.to_string());
        script += &format!("\nsleep 0.00{} & {step}; echo status $?", choose(4));
    }
    script
}

fn create_workspace() -> Scratch {
    let scratch = create_tree(&[".env", "private/key"]);
    scratch.write_file("ws/Makefile", MAKEFILE);
    for index in 0..DIRECTORY_COUNT {
        scratch.write_file(format!("ws/g/{index}/a.c"), index.to_string());
    }
    scratch
}

#[test]
fn random_scripts_give_the_same_output_and_tree() {
    for (seed, denies) in [(1, "--deny .env --deny **/*.pem"), (2, "--deny .env --deny private")] {
        let script = generate_script(seed, scale_for_vm(60).max(STEPS.len()));
        let control = create_workspace();
        let expected =
            CommandOutput::capture(build_unconfined_command(&control, "sh").args(["-c", &script]));
        assert_eq!(expected.stderr, "");
        let expected = expected.expect_success();
        assert!(expected.lines().all(|line| !line.starts_with("status") || line == "status 0"));
        for_each_broker_arm(|arm| {
            // Without mounts, the deny of a directory traps the shell's directory opens.
            let denies =
                if arm.has_mounts() { denies } else { denies.trim_end_matches(" --deny private") };
            let scratch = create_workspace();
            let flags = format!("--write . --timeout 300s --journal ../journal {denies}");
            let actual = arm.run_shell(&scratch, &split_words(&flags), &script);
            assert_eq!(actual.stderr, "", "seed {seed}");
            assert_eq!(actual.expect_success(), expected, "seed {seed}");
            assert_eq!(
                snapshot_tree(&scratch.workspace),
                snapshot_tree(&control.workspace),
                "seed {seed}"
            );
        });
    }
}
