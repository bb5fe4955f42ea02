//! Runs the examples in README.md and docs/.
//!
//! A page's `console` blocks run in order, in one shell, in a new `/home/me/project` that contains
//! `src/hello.c`. `$ ` begins a command, and `> ` or a backslash continues it. The following lines
//! are its complete expected output, in which `…` matches any text. A command may exit with a
//! non-zero status only if its expected output contains literal text.
//!
//! `my-agent` is a stand-in for a coding agent, and its model server is a listener on a free port.
//!
//! A `toml` block with no table is a policy. If it begins with `# NAME.toml`, it is also saved as
//! that file.

use std::net::TcpListener;
use std::path::PathBuf;

use pinfold::Policy;

use crate::support::{
    CommandOutput, Scratch, build_unconfined_command, check_tool_installed, get_pinfold_path,
    install_script,
};

/// The port of the model server in the pages.
const MODEL_PORT: &str = "11434";

const AGENT_SCRIPT: &str = r#"#!/bin/bash -e
: "${AGENT_API_KEY:?}"
(echo "$1" >/dev/tcp/localhost/11434) 2>/dev/null || { echo 'my-agent: cannot reach the model'; exit 1; }
mkdir -p ~/.my-agent
echo "$1" >>~/.my-agent/history
cat .env
git ls-files >/dev/null
sed -i 's/"hello"/"hello, world"/' src/hello.c
cc -o hello src/hello.c
echo "my-agent: the program prints \"$(./hello)\""
"#;

fn read_pages() -> Vec<(PathBuf, String)> {
    let root = std::env::var_os("PINFOLD_TEST_MANUAL").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let root = PathBuf::from(root);
    let entries =
        [root.join("docs"), root].into_iter().flat_map(|directory| directory.read_dir().unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    let pages = paths.filter(|path| path.extension() == Some("md".as_ref()));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// Returns the text of each code block in `language`, without the indentation of its fence.
fn extract_blocks(page: &str, language: &str) -> Vec<String> {
    let (mut lines, mut blocks) = (page.lines(), Vec::new());
    while let Some(line) = lines.next() {
        let Some((indent, info)) = line.split_once("```") else { continue };
        let body = lines.by_ref().take_while(|line| line.trim() != "```");
        let body = body.map(|line| format!("{}\n", line.strip_prefix(indent).unwrap_or(line)));
        blocks.extend((info.split(' ').next() == Some(language)).then_some(body.collect()));
    }
    blocks
}

/// Returns each command of `page`, with its expected output.
fn parse_commands(page: &str) -> Vec<(String, String)> {
    let mut commands: Vec<(String, String)> = Vec::new();
    for line in extract_blocks(page, "console").concat().split_inclusive('\n') {
        if let Some(command) = line.strip_prefix("$ ") {
            commands.push((command.into(), String::new()));
            continue;
        }
        let (command, expected) = commands.last_mut().expect("a console block begins with `$ `");
        match line.strip_prefix("> ").filter(|_| expected.is_empty()) {
            Some(continuation) => command.push_str(continuation),
            None if command.ends_with("\\\n") => command.push_str(line),
            None => expected.push_str(line),
        }
    }
    commands
}

fn matches_expected(expected: &str, output: &str) -> bool {
    let Some((first, rest)) = expected.split_once('…') else { return expected == output };
    let (middle, last) = rest.rsplit_once('…').unwrap_or(("", rest));
    let between = output.strip_prefix(first).and_then(|output| output.strip_suffix(last));
    let mut parts = middle.split('…');
    between
        .and_then(|text| parts.try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

/// Runs the commands of `page`, and describes each one whose output or status is unexpected.
fn find_mismatches(page: &str) -> Vec<String> {
    let (scratch, model_server) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = model_server.local_addr().unwrap().port().to_string();
    let page = &page.replace(MODEL_PORT, &port);
    install_script(&scratch, "home/.local/bin/my-agent", &AGENT_SCRIPT.replace(MODEL_PORT, &port));
    scratch.write_file(
        "home/project/src/hello.c",
        "#include <stdio.h>\nint main(void) { puts(\"hello\"); }\n",
    );
    scratch.create_symlink("bin/pinfold", get_pinfold_path());
    for policy in extract_blocks(page, "toml") {
        let name = policy.lines().next().and_then(|line| line.strip_prefix("# "));
        if let Some(name) = name.filter(|name| name.ends_with(".toml")) {
            scratch.write_file(format!("home/project/{name}"), &policy);
        }
    }

    let commands = parse_commands(page);
    let mut script =
        format!("exec 2>&1; PATH=$PATH:~/.local/bin:{}\n", scratch.path("bin").display());
    for (command, _) in &commands {
        script += &format!("{command}status=$?; printf '\\0%s\\0' $status; (exit $status)\n");
    }
    let mut shell = build_unconfined_command(&scratch, "bash");
    let stdout = CommandOutput::capture(
        shell.current_dir(scratch.path("home/project")).args(["-c", &script]),
    )
    .stdout;
    let stdout = stdout.replace(scratch.home.to_str().unwrap(), "/home/me");

    let mut parts = stdout.split('\0');
    let describe_mismatch = |(command, expected): &(String, String)| {
        let (output, status) = (parts.next().unwrap_or_default(), parts.next().unwrap_or("none"));
        let may_fail = status != "none" && expected.contains(char::is_alphanumeric);
        let is_match =
            matches_expected(expected.trim_end(), output.trim_end()) && (status == "0" || may_fail);
        (!is_match).then(|| {
            format!("$ {command}{expected}but it printed, with status {status}:\n{output}")
        })
    };
    commands.iter().filter_map(describe_mismatch).collect()
}

#[test]
fn every_console_block_prints_what_it_shows() {
    if !check_tool_installed("/usr/bin/cc", "gcc") {
        return;
    }
    let pages = read_pages();
    assert!(pages.iter().any(|(_, page)| !parse_commands(page).is_empty()));
    let report: String = (pages.iter())
        .flat_map(|(path, page)| {
            find_mismatches(page).into_iter().map(move |mismatch| (path, mismatch))
        })
        .map(|(path, mismatch)| format!("\n{}:\n{mismatch}", path.display()))
        .collect();
    assert!(report.is_empty(), "{report}");
}

#[test]
fn every_policy_block_freezes() {
    let (scratch, mut count) = (Scratch::new(), 0);
    for (path, page) in read_pages() {
        for text in extract_blocks(&page, "toml") {
            let table: toml::Table = text.parse().unwrap();
            if !table.values().any(|value| value.get(0).unwrap_or(value).is_table()) {
                let frozen = Policy::from_toml(&text)
                    .and_then(|policy| scratch.policy().merge(policy).freeze());
                frozen.unwrap_or_else(|error| panic!("{}: {error}\n{text}", path.display()));
                count += 1;
            }
        }
    }
    assert!(count > 0);
}

#[test]
fn a_block_with_incorrect_output_is_detected() {
    let count = |block: &str| find_mismatches(&format!("```console\n{block}\n```\n")).len();
    assert_eq!(count("$ echo a b \\\n  c; pwd\na … c\n/home/me/…\n$ cat <<END\n> x\n> END\nx"), 0);
    assert_eq!(count("$ ls none\nls: …\n$ echo $?\n2"), 0);
    for block in ["$ echo a", "$ echo ab\na…ab", "$ echo ab\n…b…a…", "$ false", "$ ls none\n…"]
    {
        assert_eq!(count(block), 1, "{block}");
    }
}
