//! Runs `fixtures/*.toml`, whose format is described in `fixtures/README.md`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;

use pinfold::Guarantee;
use serde::Deserialize;
use serde_json::Value;

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, assert_contains_all,
    assert_refusal_journaled, build_unconfined_command, filter_events, for_each_arm,
    install_program, take_journal,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fixture {
    about: String,
    #[serde(default)]
    needs: Vec<Guarantee>,
    home: Option<PathBuf>,
    #[serde(default)]
    tree: BTreeMap<String, Node>,
    run: Vec<Run>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Node {
    File(String),
    Link { link: PathBuf },
    Copy { copy: PathBuf },
    Any { exists: bool },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    policy: toml::Table,
    #[serde(default)]
    within: Vec<toml::Table>,
    script: String,
    verdict: Verdict,
    #[serde(default)]
    stdout: String,
    unconfined: Option<String>,
    #[serde(default)]
    says: Vec<String>,
    events: Vec<Event>,
    #[serde(default)]
    after: BTreeMap<String, Node>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Admitted,
    Refused,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    event: String,
    access: String,
    judged: PathBuf,
    resolved: Option<PathBuf>,
}

#[test]
fn every_fixture_gives_the_same_result_on_every_arm() {
    let get_default_directory = || Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let directory =
        std::env::var_os("PINFOLD_TEST_FIXTURES").map_or_else(get_default_directory, Into::into);
    let mut files: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "toml"));
    assert!(!files.is_empty());

    files.retain(|file| catch_unwind(|| run_fixture(file)).is_err());
    assert!(files.is_empty(), "failed fixtures: {files:#?}");
}

fn run_fixture(file: &Path) {
    let fixture: Fixture = toml::from_str(&fs::read_to_string(file).unwrap()).unwrap();
    println!("{}: {}", file.display(), fixture.about);
    fixture.run_unconfined();
    let mut first_arm_events = None;
    for_each_arm(&fixture.needs, |arm| {
        let scratch = fixture.create_scratch();
        let events: Vec<_> =
            fixture.run.iter().map(|run| fixture.run_jailed(run, arm, &scratch)).collect();
        assert_eq!(
            first_arm_events.get_or_insert_with(|| events.clone()),
            &events,
            "the arms differ"
        );
    });
}

impl Fixture {
    fn create_scratch(&self) -> Scratch {
        let scratch = Scratch::new();
        for (name, node) in &self.tree {
            match node {
                Node::File(contents) => _ = scratch.write_file(name, contents),
                Node::Link { link } => _ = scratch.create_symlink(name, link),
                Node::Copy { copy } => _ = install_program(&scratch, copy, name),
                Node::Any { .. } => _ = scratch.create_dir(name),
            }
        }
        scratch
    }

    fn run_script(&self, command: &mut Command, run: &Run, scratch: &Scratch) -> CommandOutput {
        command.envs(self.home.iter().map(|home| ("HOME", scratch.path(home))));
        CommandOutput::capture(command.args(["-c", &run.script]))
    }

    fn run_unconfined(&self) {
        let scratch = self.create_scratch();
        for run in &self.run {
            let stdout = self
                .run_script(&mut build_unconfined_command(&scratch, "sh"), run, &scratch)
                .expect_success();
            assert_eq!(&stdout, run.unconfined.as_ref().unwrap_or(&run.stdout), "unconfined");
        }
    }

    /// Executes and verifies `run`. Returns its `fs.*` events, including those of the baseline.
    fn run_jailed(&self, run: &Run, arm: &AvailableArm, scratch: &Scratch) -> Vec<Event> {
        let layers = [&run.policy].into_iter().chain(&run.within).enumerate();
        let flags = layers.map(|(index, layer)| {
            scratch.write_file(format!("layer{index}.toml"), layer.to_string());
            format!("{}=../layer{index}.toml", if index == 0 { "--policy" } else { "--within" })
        });
        let flags: Vec<_> = flags.collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).chain([JOURNAL_FLAG]).collect();
        let output = self.run_script(arm.build_command(scratch, &flags).arg("sh"), run, scratch);
        assert_contains_all(
            &output.stderr,
            &run.says.iter().map(String::as_str).collect::<Vec<_>>(),
        );

        let lines = take_journal(scratch);
        match run.verdict {
            Verdict::Admitted => {
                assert_eq!(output.expect_success(), run.stdout);
                assert_eq!(filter_events(&lines, "exec").len(), 1);
            }
            Verdict::Refused => {
                output.expect_refusal();
                assert_refusal_journaled(&lines);
            }
        }
        filter_events(&lines, "fs.pinned").into_iter().for_each(assert_pin_matches_host);
        run.after.iter().for_each(|(name, node)| assert_node_matches(&scratch.path(name), node));

        let events = collect_file_events(&lines, &scratch.root);
        let mut expected: Vec<_> = run.events.iter().collect();
        expected.sort();
        let scratch_events: Vec<_> =
            events.iter().filter(|event| event.judged.is_relative()).collect();
        assert_eq!(scratch_events, expected);
        events
    }
}

fn collect_file_events(lines: &[Value], root: &Path) -> Vec<Event> {
    let make_relative = |path: PathBuf| path.strip_prefix(root).unwrap_or(&path).to_owned();
    let is_compared = |name: &str| name.starts_with("fs.") && name != "fs.denied";
    let compared = lines.iter().filter(|line| line["event"].as_str().is_some_and(is_compared));
    let events = compared.map(|line| {
        let event = Event::deserialize(line).unwrap();
        Event {
            judged: make_relative(event.judged),
            resolved: event.resolved.map(make_relative),
            ..event
        }
    });
    let mut events: Vec<_> = events.collect();
    events.sort();
    events
}

/// The command may have removed what was pinned.
fn assert_pin_matches_host(pin: &Value) {
    if let Ok(host) = fs::symlink_metadata(pin["judged"].as_str().unwrap()) {
        assert_eq!(pin["dev"], host.dev().to_string());
        assert_eq!(pin["ino"], host.ino().to_string());
    }
}

fn assert_node_matches(path: &Path, node: &Node) {
    match node {
        Node::File(contents) => assert_eq!(&fs::read_to_string(path).unwrap(), contents),
        Node::Link { link } => assert_eq!(&fs::read_link(path).unwrap(), link),
        Node::Copy { copy } => assert!(fs::read(path).unwrap() == fs::read(copy).unwrap()),
        Node::Any { exists } => assert_eq!(path.symlink_metadata().is_ok(), *exists, "{path:?}"),
    }
}
