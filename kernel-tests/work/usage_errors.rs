//! Common usage errors. The message for each suggests a correction, and the corrected command
//! works.

use crate::support::{
    CommandOutput, Scratch, build_unconfined_command, for_each_arm, get_pinfold_path,
    install_shell_script,
};

/// The incorrect command line, the suggestion that its message must contain, and the corrected
/// command line.
const USAGE_ERRORS: &[[&str; 3]] = &[
    ["run -- cat src/a", "--read .", "run --read . -- cat src/a"],
    ["run -- ./tool", "--read ROOT/ws", "run --read ROOT/ws -- ./tool"],
    ["run --read scr/a -- cat src/a", "--read ROOT/ws/src/a", "run --read src/a -- cat src/a"],
    ["run --raed src -- true", "'--read'", "run --read src -- true"],
    ["run --read . -- cta src/a", "`cat`", "run --read . -- cat src/a"],
    ["run --read . -- tool", "./tool", "run --read . -- ./tool"],
    ["run --read . -- 'echo a'", "sh -c 'echo a'", "run --read . -- sh -c 'echo a'"],
    ["run --read src/* -- true", "--read A --read B", "run --read 'src/*' -- true"],
    ["cat src/a", "pinfold run --read . --", "run --read . -- cat src/a"],
    ["run --read link -- true", "--read ROOT/outside", "run --read ROOT/outside -- true"],
    ["run --read . -- rustup", "--profile rust", "run --read . --profile rust -- rustup"],
    ["run --read . -- uv", "--profile python", "run --read . --profile python -- ~/.local/bin/uv"],
];

#[test]
fn each_usage_error_suggests_a_working_correction() {
    let scratch = Scratch::new();
    scratch.write_file("ws/src/a", "").create_symlink("ws/link", "../outside");
    for name in ["ws/tool", "ws/src/b", "home/.cargo/bin/rustup", "home/.local/bin/uv"] {
        install_shell_script(&scratch, name, "");
    }
    // The host's own tools must not be found.
    for name in ["cat", "sh", "true"] {
        scratch.create_symlink(format!("home/.cargo/bin/{name}"), format!("/bin/{name}"));
    }
    let expand_root = |text: &str| text.replace("ROOT", scratch.root.to_str().unwrap());
    for_each_arm(&[], |arm| {
        let waivers = arm.missing.iter().map(|missing| format!(" --allow-missing {missing}"));
        let run = format!("run --arm {}{} ", arm.kind, waivers.collect::<String>());
        let run_command_line = |arguments: &str| {
            let line = format!(
                "PATH=~/.cargo/bin; \"$0\" {}",
                expand_root(arguments).replace("run ", &run)
            );
            CommandOutput::capture(
                build_unconfined_command(&scratch, "sh")
                    .args(["-c", &line])
                    .arg(get_pinfold_path()),
            )
        };
        for [incorrect, suggestion, corrected] in USAGE_ERRORS {
            let output = run_command_line(incorrect);
            assert!(
                output.code != Some(0) && output.stderr.contains(&expand_root(suggestion)),
                "{incorrect}: {output:#?}"
            );
            run_command_line(corrected).expect_success();
        }
    });
}
