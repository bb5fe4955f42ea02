//! uvx, pre-commit, pnpm and Yarn under their profiles, on packages that the tests generate.

use super::tools::{ToolFixture, for_each_tool_fixture};
use crate::support::assert_contains;

/// Every package is a local file, so nothing connects to this port. The rule only makes a profile
/// use the project's cache, as it does whenever the network is not off.
const ONLINE_FLAGS: &str = "--profile node --allow-host localhost:9";

/// Creates `NAME.tgz` in the project for each of `names`. Each package exports its name.
fn create_npm_packages(fixture: &ToolFixture, names: &str) {
    fixture.shell.run_on_host(&format!(
        r#"mkdir $1/package; for name in {names}; do
            echo "{{\"name\": \"$name\", \"version\": \"1.0.0\"}}" >$1/package/package.json
            echo "module.exports = '$name'" >$1/package/index.js
            tar -C $1 -czf $name.tgz package
        done
        echo '{{"name": "app"}}' >package.json"#
    ));
}

/// Runs `script` in a jail, asserts that `host_cache` stays unchanged, and returns the last line.
#[track_caller]
fn run_beside_cache(fixture: &ToolFixture, host_cache: &str, flags: &str, script: &str) -> String {
    let take_snapshot = || {
        fixture
            .shell
            .run_on_host(&format!("find $1/{host_cache} -type f -exec sha256sum {{}} + | sort"))
    };
    let before = take_snapshot();
    let stdout = fixture.run_in_jail(flags, script).expect_success();
    assert!(!before.is_empty() && take_snapshot() == before, "{host_cache} is empty or changed");
    stdout.lines().last().unwrap_or_default().into()
}

#[test]
fn pnpm_takes_turns_with_the_host() {
    for_each_tool_fixture(|fixture| {
        create_npm_packages(fixture, "a b c d");
        let run =
            |flags, script| run_beside_cache(fixture, "home/.local/share/pnpm", flags, script);
        fixture.shell.run_on_host("pnpm add --offline ./a.tgz ./b.tgz");
        let script = r#"pnpm remove --offline b; rm -r node_modules; pnpm install --offline
            node -p "require('a')""#;
        assert_eq!(run("--profile node", script), "a");
        fixture.shell.run_on_host("pnpm add --offline ./b.tgz");

        // Without mounts, the project's store cannot have the path of the host's.
        let reinstall = if fixture.arm.has_mounts() { "" } else { "rm -r node_modules;" };
        let script = format!(r#"{reinstall} pnpm add --offline ./c.tgz; node -p "require('c')""#);
        assert_eq!(run(ONLINE_FLAGS, &script), "c");
        let script = format!(
            r#"{reinstall} pnpm add --offline ./d.tgz >&2; node -p "[...'abcd'].map(require).join('')""#
        );
        assert_eq!(fixture.shell.run_on_host(&script), "abcd\n");
    });
}

#[test]
fn yarn_uses_the_hosts_cache_offline_and_its_own_otherwise() {
    for_each_tool_fixture(|fixture| {
        create_npm_packages(fixture, "a b");
        let run = |flags, script| run_beside_cache(fixture, "home/.yarn", flags, script);
        fixture.shell.run_on_host("touch yarn.lock; yarn add a@file:a.tgz");
        assert_eq!(run("--profile node", r#"yarn install; yarn node -p "require('a')""#), "a");
        let script =
            r#"yarn add b@file:b.tgz; node -r ./.pnp.cjs -p "require('a') + require('b')""#;
        assert_eq!(run(ONLINE_FLAGS, script), "ab");
    });
}

#[test]
fn yarn_keeps_a_cache_that_belongs_to_the_project() {
    for_each_tool_fixture(|fixture| {
        create_npm_packages(fixture, "a");
        fixture.shell.scratch.write_file("home/project/.yarnrc.yml", "enableGlobalCache: false");
        let script = "touch yarn.lock; yarn add a@file:a.tgz; ls .yarn/cache/a-*.zip";
        fixture.run_in_jail("--profile node", script).expect_success();
    });
}

#[test]
fn uvx_runs_and_installs_a_tool_only_for_the_project() {
    for_each_tool_fixture(|fixture| {
        let info = "tool/tool-1.dist-info";
        (fixture.shell.scratch)
            .write_file("tool/tool.py", "def main(): print('ran')\n")
            .write_file(format!("{info}/RECORD"), "")
            .write_file(format!("{info}/entry_points.txt"), "[console_scripts]\ntool = tool:main\n")
            .write_file(
                format!("{info}/METADATA"),
                "Metadata-Version: 2.1\nName: tool\nVersion: 1\n",
            )
            .write_file(format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        fixture
            .shell
            .run_on_host("cd $1/tool; python3 -m zipfile -c ~/project/tool-1-py3-none-any.whl *");
        let script = "export UV_OFFLINE=1; uvx --from ./tool-*.whl tool
            uv tool install -q ./tool-*.whl; $UV_TOOL_BIN_DIR/tool";
        assert_eq!(fixture.run_in_jail("--profile python", script).expect_success(), "ran\nran\n");
        fixture.shell.run_on_host("test ! -e ~/.local; test ! -e ~/.cache/uv");
    });
}

#[test]
fn pre_commit_clones_and_runs_its_hooks_on_a_commit() {
    for_each_tool_fixture(|fixture| {
        let hook = "[{id: check, name: check, entry: check.sh, language: script}]";
        (fixture.shell.scratch)
            .write_file("home/.gitconfig", "[user]\nname = Ada\nemail = ada@example.org\n")
            .write_file("hooks/.pre-commit-hooks.yaml", hook)
            .write_file("hooks/check.sh", "#!/bin/sh\n! grep forbidden \"$@\"\n");
        fixture.shell.run_on_host(
            r#"(cd $1/hooks; chmod +x check.sh; git init -q; git add .; git commit -qm a; git tag v1.0)
            echo "repos: [{repo: $1/hooks, rev: v1.0, hooks: [{id: check}]}]" >.pre-commit-config.yaml
            git init -q; git add .; git commit -qm first; pre-commit install"#,
        );
        let commit = |text| {
            let script = format!("echo {text} >file; git add file; git commit -qm second");
            let flags = format!(
                "--profile git,python --read {}",
                fixture.shell.scratch.path("hooks").display()
            );
            fixture.run_in_jail(&flags, &script)
        };
        assert_contains(commit("forbidden").expect_failure(), "hook id: check");
        commit("allowed").expect_success();
        fixture.shell.run_on_host("! ls -d ~/.cache/pre-commit/repo*");
    });
}
