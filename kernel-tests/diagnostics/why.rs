//! `why` agrees with `run` on the paths that a jail provides itself.

use crate::support::{
    CommandOutput, Scratch, assert_contains, build_pinfold_command, chmod, for_each_arm,
    split_words,
};

#[test]
fn why_agrees_with_run_on_the_jails_own_paths() {
    let host_directory = tempfile::tempdir_in("/tmp").unwrap();
    let host_path = host_directory.path().join("file");
    std::fs::write(&host_path, "text").unwrap();
    let (host_file, new_file) =
        (host_path.display().to_string(), format!("{}.new", host_directory.path().display()));
    let accesses = [
        ("write", &*new_file),
        ("write", &host_file),
        ("read", &host_file),
        ("read", "/tmp"),
        ("read", "/dev"),
        ("read", "/proc/self/status"),
        ("read", "/dev/stdin"),
        ("write", "/dev/null"),
        ("read", "/dev/zero"),
        ("read", "/dev/ptmx"),
        ("device", "/dev/ptmx"),
        ("read", "/etc/passwd"),
        ("write", "/etc/passwd"),
        ("read", ".."),
        ("read", "../links/file"),
        ("exec", "./script"),
    ];
    for_each_arm(&[pinfold::Guarantee::Landlock], |arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/file", "text").create_symlink("links/file", "../ws/file");
        scratch.write_file("tool", "#!/bin/sh\n").write_file("ws/script", "#!../tool\n");
        ["tool", "ws/script"].iter().for_each(|path| chmod(scratch.path(path), 0o755));
        let attempts = accesses.map(|(access, path)| match access {
            "read" => format!("(: <{path})"),
            "write" => format!("(: >>{path})"),
            "device" => format!("(: <>{path})"),
            _ => path.into(),
        });
        let script = attempts.map(|attempt| format!("{attempt} 2>/dev/null; echo $?\n")).concat();
        let no_baseline = "--write . --no-system --read /usr --read /bin --read /lib --read /lib64";
        for flags in ["--write .", no_baseline].map(split_words) {
            let statuses = arm.run_shell(&scratch, &flags, &script).expect_success();
            assert_eq!(statuses.lines().count(), accesses.len());
            for ((access, path), status) in accesses.iter().zip(statuses.lines()) {
                let mut why = build_pinfold_command(&scratch);
                why.args(["why", access, path, "--arm", arm.kind.name()]).args(&flags);
                why.args(arm.missing.iter().map(|missing| format!("--allow-missing={missing}")));
                let output = CommandOutput::capture(&mut why);
                let expected = Some(i32::from(status != "0"));
                assert_eq!(output.code, expected, "{access} {path} {flags:?}: {output:#?}");
            }
        }
    });
}

#[test]
fn why_connect_takes_a_host_without_a_port() {
    let scratch = Scratch::new();
    scratch.write_file("ws/b.test", "");
    for (destination, expected) in [
        ("192.0.2.7", "allowed: connect 192.0.2.7:443"),
        ("a.test", "denied: connect a.test:443"),
        ("b.test", "/ws/b.test"),
        ("absent.sock", "/ws/absent.sock"),
    ] {
        let mut why = build_pinfold_command(&scratch);
        why.args(["why", "connect", destination, "--allow-host", "192.0.2.7"]);
        assert_contains(CommandOutput::capture(&mut why).stdout, expected);
    }
}
