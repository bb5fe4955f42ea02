//! Policies that are learned from real builds repeat them from a clean tree.

use std::path::Path;

use pinfold::Guarantee;

use crate::support::{
    AvailableArm, SECRET, ShellFixture, check_tool_installed, for_each_arm, get_available_arms,
    get_cargo_path,
};

struct Build<'a> {
    files: &'a [(&'a str, &'a str)],
    /// Flags in addition to write access to the project and the home directory.
    flags: &'a [&'a str],
    search_path: &'a str,
    script: &'a str,
    expected_output: &'a str,
    /// The project's files that the learned policy must not let a command change.
    read_only: &'a [&'a str],
}

/// Learns on each arm, and replays on the next, so that a policy is shown to be portable.
fn check_build(build: &Build) {
    let arms = get_available_arms().iter();
    let mut arms = Vec::from_iter(arms.filter(|arm| !arm.missing.contains(&Guarantee::Denies)));
    let create_project = |arm: &AvailableArm| {
        let mut fixture = ShellFixture::new(arm);
        for (path, contents) in build.files {
            fixture.scratch.write_file(format!("home/project/{path}"), contents);
        }
        fixture.scratch.write_file("home/.ssh/key", SECRET).write_file("home/notes", SECRET);
        fixture.set_cwd("home/project");
        fixture.set_env("PATH", build.search_path);
        fixture
    };
    for_each_arm(&[Guarantee::Denies], |arm| {
        let fixture = create_project(arm);
        let flags = [&["--write", "~", "--learn", "../../learned.toml"], build.flags].concat();
        let output = fixture.run_in_jail(&flags, build.script);
        assert!(!output.stderr.contains("pinfold:"), "{output:#?}");
        assert!(output.expect_success().contains(build.expected_output));
        let learned = fixture.scratch.read("learned.toml");
        println!("{learned}");
        assert!(learned.lines().count() < 20 && !learned.contains(".cache/pinfold"));

        arms.rotate_left(1);
        let fixture = create_project(arms[0]);
        fixture.scratch.write_file("learned.toml", learned);
        let flags = ["--policy", "../../learned.toml"];
        let output = fixture.run_in_jail(&flags, build.script).expect_success();
        assert!(output.contains(build.expected_output), "{output}");
        fixture.assert_hidden(&flags, &["home/.ssh/key", "home/notes"]);
        let appends = build.read_only.iter().map(|path| format!("echo >>{path}"));
        fixture.assert_only_host_succeeds(&flags, &Vec::from_iter(appends));
    });
}

#[test]
fn a_c_build_is_learned() {
    if !check_tool_installed("/usr/bin/cc", "gcc") {
        return;
    }
    let makefile = "build/hello: build/main.o build/name.o\n\t$(CC) -o $@ $^\n\
                    build/%.o: src/%.c include/name.h | build\n\t$(CC) -Iinclude -c -o $@ $<\n\
                    build:\n\tmkdir build\n";
    check_build(&Build {
        files: &[
            ("Makefile", makefile),
            ("include/name.h", "const char *get_name(void);\nint puts(const char *);\n"),
            ("src/name.c", "const char *get_name(void) { return \"hello\"; }\n"),
            ("src/main.c", "#include \"name.h\"\nint main(void) { puts(get_name()); }\n"),
        ],
        flags: &[],
        search_path: "/usr/bin:/bin",
        script: "make -s; build/hello",
        expected_output: "hello",
        read_only: &["src/main.c", "Makefile"],
    });
}

#[test]
fn a_rust_build_is_learned() {
    let cargo = get_cargo_path();
    if !check_tool_installed(&cargo, "a Rust toolchain that this user can execute") {
        return;
    }
    let bin = Path::new(&cargo).parent().unwrap();
    check_build(&Build {
        files: &[
            ("Cargo.toml", "[package]\nname = 'app'\nversion = '1.0.0'\nedition = '2021'\n"),
            ("src/main.rs", "fn main() { println!(\"hello\") }"),
        ],
        flags: &["--read", bin.parent().unwrap().to_str().unwrap()],
        search_path: &format!("{}:/usr/bin", bin.display()),
        script: "cargo run --offline -q",
        expected_output: "hello",
        read_only: &["src/main.rs", "Cargo.toml"],
    });
}

#[test]
fn a_node_build_is_learned() {
    if !Path::new("/usr/local/bin/npm").exists() && !check_tool_installed("/usr/bin/npm", "npm") {
        return;
    }
    let manifest =
        r#"{"scripts": {"build": "node build.js"}, "dependencies": {"dep": "file:dep"}}"#;
    let build_script = "fs = require('fs'); fs.mkdirSync('dist', {recursive: true})
        fs.writeFileSync('dist/out.js', `console.log('${require('dep').name}')`)";
    check_build(&Build {
        files: &[
            ("package.json", manifest),
            ("build.js", build_script),
            ("dep/package.json", r#"{"name": "dep", "version": "1.0.0"}"#),
            ("dep/index.js", "exports.name = 'hello'"),
        ],
        flags: &["--profile", "node"],
        search_path: "/usr/local/bin:/usr/bin:/bin",
        script: "npm install --offline --no-audit; npm run build; node dist/out.js",
        expected_output: "hello",
        read_only: &["build.js", "package.json"],
    });
}

#[test]
fn a_python_build_is_learned() {
    if !check_tool_installed("/usr/share/python-wheels", "python3-venv") {
        return;
    }
    let test = "import unittest, app\nclass Test(unittest.TestCase):\n  \
                def test_name(self): self.assertEqual(app.NAME, 'hello')\n";
    check_build(&Build {
        files: &[
            ("app/__init__.py", "NAME = 'hello'\n"),
            ("app/__main__.py", "print('hello')\n"),
            ("test_app.py", test),
        ],
        flags: &[],
        search_path: "/usr/bin:/bin",
        script: "python3 -m venv --without-pip .venv; . .venv/bin/activate
            python -m unittest -q; mkdir dist; python -m zipapp app -o dist/app.pyz
            python dist/app.pyz",
        expected_output: "hello",
        read_only: &["app/__init__.py", "test_app.py"],
    });
}
