//! The parts of the home directory that the toolchain profiles grant, and those that they do not.

use pinfold::Guarantee;

use crate::support::{SECRET, ShellFixture, for_each_arm, for_each_shell, install_shell_script};

const ALL_PROFILE_FLAGS: &[&str] = &[
    "--write=.",
    "--profile=rust",
    "--profile=python",
    "--profile=node",
    "--profile=go",
    "--profile=java",
];

/// Installs `programs`, and asserts that the jail can execute but not modify each one.
fn assert_programs_are_read_only(fixture: &ShellFixture, programs: &[&str]) {
    programs.iter().for_each(|name| install_shell_script(&fixture.scratch, name, "echo ran"));
    let script: String = programs.iter().map(|name| format!("$1/{name}\n")).collect();
    let output = fixture.run_in_jail(ALL_PROFILE_FLAGS, &script);
    assert_eq!(output.stderr, "");
    assert_eq!(output.expect_success(), "ran\n".repeat(programs.len()));
    fixture.assert_protected(ALL_PROFILE_FLAGS, programs);
}

#[test]
fn toolchains_are_found_in_their_default_locations() {
    for_each_shell(|fixture| {
        assert_programs_are_read_only(
            fixture,
            &[
                "home/.cargo/bin/cargo",
                "home/.rustup/toolchains/stable/bin/rustc",
                "home/.pyenv/shims/python",
                "home/.pyenv/versions/3.13/bin/python",
                "home/.local/bin/uv",
                "home/.local/share/uv/python/cpython/bin/python",
                "home/.nvm/versions/node/v22/bin/node",
                "home/sdk/go1.24/bin/go",
                "home/go/bin/gopls",
                "home/.local/share/uv/tools/pre-commit/bin/python",
                "home/.jdks/temurin-25/bin/java",
                "home/.sdkman/candidates/maven/3.9/bin/mvn",
            ],
        );
    });
}

#[test]
fn toolchains_are_found_through_the_callers_environment() {
    for_each_shell(|fixture| {
        let relocations = [
            ("CARGO_HOME", "opt/cargo", "bin/cargo"),
            ("RUSTUP_HOME", "opt/rustup", "toolchains/stable/bin/rustc"),
            ("PYENV_ROOT", "opt/pyenv", "shims/python"),
            ("UV_PYTHON_INSTALL_DIR", "opt/uv", "cpython/bin/python"),
            ("VIRTUAL_ENV", "opt/venv", "bin/pytest"),
            ("NVM_DIR", "opt/nvm", "versions/node/v22/bin/node"),
            ("GOROOT", "opt/go", "pkg/tool/link"),
            ("GOPATH", "opt/gopath", "bin/gopls"),
            ("JAVA_HOME", "opt/jdk", "bin/java"),
            ("SDKMAN_DIR", "opt/sdkman", "candidates/gradle/9/bin/gradle"),
        ];
        relocations.iter().for_each(|(name, directory, _)| {
            fixture.set_env(name, fixture.scratch.path(directory))
        });
        let programs = relocations.map(|(_, directory, program)| format!("{directory}/{program}"));
        assert_programs_are_read_only(fixture, &programs.each_ref().map(|program| &**program));
        fixture
            .scratch
            .write_file("opt/cargo/credentials.toml", SECRET)
            .write_file("opt/venv/pip.conf", SECRET);
        fixture
            .assert_hidden(ALL_PROFILE_FLAGS, &["opt/cargo/credentials.toml", "opt/venv/pip.conf"]);
    });
}

#[test]
fn a_symlink_out_of_a_toolchain_is_refused() {
    for_each_shell(|fixture| {
        fixture.set_env("VIRTUAL_ENV", fixture.scratch.path("venv"));
        fixture.scratch.create_dir("venv/bin");
        fixture.run_in_jail(ALL_PROFILE_FLAGS, "ls $VIRTUAL_ENV/bin").expect_success();
        fixture.scratch.create_symlink("venv/lib", "../outside");
        assert!(
            fixture
                .run_in_jail(ALL_PROFILE_FLAGS, "cat $VIRTUAL_ENV/lib/secret")
                .expect_refusal()
                .contains("fs.path_mismatch")
        );
    });
}

#[test]
fn no_credential_is_readable() {
    for_each_shell(|fixture| {
        let files = [
            "home/.cargo/credentials.toml",
            "home/.cargo/credentials",
            "home/.npmrc",
            "home/.nvm/versions/node/v22/etc/npmrc",
            "home/.netrc",
            "home/.pypirc",
            "home/.config/pip/pip.conf",
            "home/.config/uv/uv.toml",
            "home/.local/share/uv/credentials/credentials.toml",
            "home/.config/go/env",
            "home/.m2/settings.xml",
            "home/.gradle/gradle.properties",
            "home/.yarnrc.yml",
            "home/.local/share/uv/tools/pre-commit/uv-receipt.toml",
            "home/.ssh/id_ed25519",
        ];
        for file in files {
            fixture.scratch.write_file(file, SECRET);
        }
        fixture
            .scratch
            .create_dir("home/.cargo/registry/cache")
            .create_dir("home/.nvm/versions/node/v22/bin");
        fixture.assert_hidden(ALL_PROFILE_FLAGS, &files);
        for name in ["CARGO_REGISTRY_TOKEN", "NPM_TOKEN", "PIP_INDEX_URL", "GOPROXY", "HTTPS_PROXY"]
        {
            fixture.set_env(name, SECRET);
        }
        fixture.assert_only_host_succeeds(ALL_PROFILE_FLAGS, &[format!("env | grep {SECRET}")]);
    });
}

#[test]
fn the_pip_configuration_of_a_python_installation_needs_an_explicit_grant() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let fixture = ShellFixture::new(arm);
        let files = ["home/.pyenv/versions/3/pip.conf", "home/.pyenv/versions/3/envs/a/pip.conf"];
        fixture.scratch.write_file(files[0], SECRET).write_file(files[1], SECRET);
        fixture.assert_hidden(ALL_PROFILE_FLAGS, &files);
        let flags = [ALL_PROFILE_FLAGS, &["--read", "~/.pyenv/versions/3/pip.conf"]].concat();
        assert_eq!(
            fixture.run_in_jail(&flags, &format!("cat $1/{}", files[0])).expect_success(),
            SECRET
        );
    });
}

#[test]
fn the_callers_certificates_are_readable_with_the_network_on_unless_they_contain_a_key() {
    for_each_shell(|fixture| {
        let online_flags = [ALL_PROFILE_FLAGS, &["--net=on"]].concat();
        fixture.set_env("PIP_CERT", fixture.scratch.path("home/ca.pem"));
        fixture.scratch.write_file("home/ca.pem", "CERTIFICATE");
        assert_eq!(
            fixture.run_in_jail(&online_flags, "cat $PIP_CERT").expect_success(),
            "CERTIFICATE"
        );
        fixture.assert_hidden(ALL_PROFILE_FLAGS, &["home/ca.pem"]);
        fixture.scratch.write_file("home/ca.pem", "CERTIFICATE, and a dummy PRIVATE KEY");
        fixture.assert_hidden(&online_flags, &["home/ca.pem"]);
    });
}

#[test]
fn cargo_configuration_is_readable_unless_it_could_contain_a_credential() {
    for_each_shell(|fixture| {
        let file = "home/.cargo/config.toml";
        fixture.scratch.write_file(
            file,
            "build.jobs = 1\nsource.m.registry = 'sparse+https://example.org/'\n",
        );
        fixture.run_in_jail(ALL_PROFILE_FLAGS, &format!("cat $1/{file}")).expect_success();
        for text in [
            "registry.token = 'x'",
            "# token = 'x'",
            "source.m.registry = 'https://x@example.org/'",
            "http.proxy = 'me:x@example.org:80'",
            "[env]\nKEY = 'x'",
        ] {
            fixture.scratch.write_file(file, text);
            fixture.assert_hidden(ALL_PROFILE_FLAGS, &[file]);
        }
    });
}

#[test]
fn a_file_that_cargos_configuration_includes_is_screened_like_it() {
    for_each_shell(|fixture| {
        let (config, included) = ("home/.cargo/config.toml", "home/included.toml");
        fixture.scratch.write_file(included, "registry.token = 'x'");
        fixture
            .scratch
            .write_file(config, "include = [{ path = '../included.toml', optional = true }]");
        fixture.run_in_jail(ALL_PROFILE_FLAGS, &format!("cat $1/{config}")).expect_success();
        fixture.assert_hidden(ALL_PROFILE_FLAGS, &[included]);
        for includes in ["'../included.toml'", "'config.toml', 'config.toml'"] {
            fixture.scratch.write_file(config, format!("include = [{includes}]"));
            fixture.assert_hidden(ALL_PROFILE_FLAGS, &[config, included]);
        }
    });
}

#[test]
fn a_project_cache_persists_and_is_shared_with_neither_the_host_nor_another_project() {
    for_each_shell(|fixture| {
        let online_flags = [ALL_PROFILE_FLAGS, &["--net=on"]].concat();
        let for_each_cache = |action: &str| {
            let caches =
                "$CARGO_HOME $PIP_CACHE_DIR $UV_CACHE_DIR $npm_config_cache $GOCACHE $GOMODCACHE";
            format!("for cache in {caches}; do {action}; done")
        };
        fixture
            .run_in_jail(&online_flags, &for_each_cache("mkdir -p $cache; echo kept >$cache/mark"))
            .expect_success();
        assert_eq!(
            fixture.run_in_jail(&online_flags, &for_each_cache("cat $cache/mark")).expect_success(),
            "kept\n".repeat(6)
        );
        fixture.set_cwd("outside");
        fixture
            .run_in_jail(&online_flags, &for_each_cache("test ! -e $cache/mark"))
            .expect_success();

        fixture
            .scratch
            .create_dir("home/.cargo/registry/cache")
            .create_dir("home/go/pkg/mod/cache/download");
        fixture.assert_protected(
            ALL_PROFILE_FLAGS,
            &[
                "home/.cargo/registry/cache/new",
                "home/.cargo/config.toml",
                "home/go/pkg/mod/new",
                "home/.cache/go-build/new",
                "home/.cache/pip/new",
                "home/.cache/pinfold/new",
                "home/.npm/new",
            ],
        );
    });
}
