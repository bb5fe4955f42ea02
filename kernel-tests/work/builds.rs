//! Real toolchains, with only `--write .` and their profile, on packages that the tests generate.

use std::path::Path;

use crate::support::{check_tool_installed, for_each_shell, get_cargo_path};

fn build_profile_flags(profile: &str) -> [&str; 4] {
    ["--write", ".", "--profile", profile]
}

#[test]
fn make_builds_a_c_program_with_no_profile() {
    if !check_tool_installed("/usr/bin/cc", "gcc") {
        return;
    }
    for_each_shell(|fixture| {
        fixture
            .scratch
            .write_file("ws/hello.c", "#include <stdio.h>\nint main(void) { puts(\"hello\"); }\n");
        fixture.scratch.write_file("ws/Makefile", "hello: hello.o\n");
        assert_eq!(
            fixture.run_in_jail(&["--write", "."], "make -s -j2; ./hello").expect_success(),
            "hello\n"
        );
    });
}

#[test]
fn cargo_tests_a_crate_offline_from_the_hosts_downloads() {
    let cargo = get_cargo_path();
    if !check_tool_installed(&cargo, "a Rust toolchain that this user can execute") {
        return;
    }
    let bin = Path::new(&cargo).parent().unwrap();
    for_each_shell(|fixture| {
        fixture.set_env("PATH", format!("{}:/usr/bin", bin.display()));
        if let Some(toolchains) =
            bin.ancestors().find(|directory| directory.ends_with("toolchains"))
        {
            fixture.set_env("RUSTUP_HOME", toolchains.parent().unwrap());
        }
        let format_manifest = |name| format!("[package]\nname = '{name}'\nversion = '1.0.0'\n");
        let dependency =
            format!("dependencies.dep.git = 'file://{}/dep'\n", fixture.scratch.root.display());
        fixture
            .scratch
            .write_file("dep/Cargo.toml", format_manifest("dep"))
            .write_file("dep/src/lib.rs", "pub const N: u8 = 7;");
        fixture.scratch.write_file("home/app/Cargo.toml", dependency + &format_manifest("app"));
        fixture
            .scratch
            .write_file("home/app/src/lib.rs", "#[test] fn seven() { assert_eq!(dep::N, 7) }");
        fixture
            .scratch
            .write_file("home/.cargo/config.toml", "include = ['../shared/first.toml']\n")
            .write_file("home/shared/first.toml", "include = [{ path = 'second.toml' }]\n")
            .write_file("home/shared/second.toml", "alias.unit = 'test --lib'\n");
        fixture.scratch.write_file("home/.cargo/credentials.toml", "registry.token = 'dummy'\n");
        fixture.set_cwd("home/app");
        fixture.run_on_host(
            "(cd $1/dep; git init -q; git add .; git -c user.name=a -c user.email=a commit -qm a)
             cargo fetch; rm -r $1/dep",
        );
        assert!(
            fixture
                .run_in_jail(&build_profile_flags("rust"), "cargo unit")
                .expect_success()
                .contains("1 passed")
        );
    });
}

#[test]
fn python_creates_a_venv_installs_a_wheel_and_runs_pytest() {
    if !check_tool_installed("/usr/share/python-wheels", "python3-venv")
        || !check_tool_installed("/usr/bin/pytest-3", "python3-pytest")
    {
        return;
    }
    for_each_shell(|fixture| {
        let info = "dep/dep-1.dist-info";
        fixture
            .scratch
            .write_file("dep/dep.py", "N = 7\n")
            .write_file(format!("{info}/RECORD"), "");
        fixture.scratch.write_file(
            format!("{info}/METADATA"),
            "Metadata-Version: 2.1\nName: dep\nVersion: 1\n",
        );
        fixture
            .scratch
            .write_file(format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        fixture.run_on_host("cd ../dep; python3 -m zipfile -c ../ws/dep-1-py3-none-any.whl *");
        fixture
            .scratch
            .write_file("ws/test_dep.py", "import dep\ndef test_seven(): assert dep.N == 7\n");
        // Copying pip into the venv takes seconds, so the system's is used.
        let script =
            "python3 -m venv --system-site-packages --without-pip .venv; . .venv/bin/activate
            python -m pip install -q --no-index ./dep-*.whl; python -m pytest -q";
        assert!(
            fixture
                .run_in_jail(&build_profile_flags("python"), script)
                .expect_success()
                .contains("1 passed")
        );
    });
}

#[test]
fn npm_installs_a_package_and_node_runs_a_test() {
    if !Path::new("/usr/local/bin/npm").exists() && !check_tool_installed("/usr/bin/npm", "npm") {
        return;
    }
    for_each_shell(|fixture| {
        // The official Node.js release installs to /usr/local, and is newer than the
        // distribution's.
        fixture.set_env("PATH", "/usr/local/bin:/usr/bin:/bin");
        fixture
            .scratch
            .write_file("package/package.json", r#"{"name": "dep", "version": "1.0.0"}"#);
        fixture
            .scratch
            .write_file("package/index.js", "exports.n = 7")
            .write_file("home/.npmrc", "_authToken=dummy");
        fixture.run_on_host("tar -C .. -czf dep.tgz package");
        fixture.scratch.write_file("ws/package.json", r#"{"scripts": {"test": "node --test"}}"#);
        fixture.scratch.write_file(
            "ws/test.js",
            "assert = require('assert'); assert.equal(require('dep').n, 7)",
        );
        let script = "npm install --offline --no-audit ./dep.tgz; npm test";
        assert!(
            fixture
                .run_in_jail(&build_profile_flags("node"), script)
                .expect_success()
                .contains("pass 1")
        );
    });
}

#[test]
fn go_builds_offline_from_the_hosts_downloads() {
    if !check_tool_installed("/usr/bin/go", "golang-go") {
        return;
    }
    for_each_shell(|fixture| {
        let (module, proxy_prefix) =
            ("module example.org/dep\n", "proxy/example.org/dep/@v/v1.0.0");
        fixture.scratch.write_file("dep/dep.go", "package dep\nconst N = 7\n");
        fixture.scratch.write_file(format!("{proxy_prefix}.mod"), module);
        fixture.scratch.write_file(format!("{proxy_prefix}.info"), r#"{"Version": "v1.0.0"}"#);
        fixture
            .scratch
            .write_file("ws/go.mod", "module app\ngo 1.19\nrequire example.org/dep v1.0.0\n");
        fixture.scratch.write_file(
            "ws/main.go",
            "package main\nimport \"example.org/dep\"\nfunc main() { println(dep.N) }\n",
        );
        fixture.run_on_host(&format!(
            "(cd ../dep; git init -q; git add .
              git archive -o $1/{proxy_prefix}.zip --prefix example.org/dep@v1.0.0/ $(git write-tree))
             GOPROXY=file://$1/proxy GOSUMDB=off GOFLAGS=-modcacherw go mod tidy; rm -r $1/proxy"
        ));
        assert_eq!(
            fixture
                .run_in_jail(&build_profile_flags("go"), "go build; ./app 2>&1")
                .expect_success(),
            "7\n"
        );
    });
}
