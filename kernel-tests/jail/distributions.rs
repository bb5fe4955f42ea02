//! The baseline on other distributions' layouts, in a mock root directory and as its root user.

use std::process::Command;

use pinfold::Guarantee;

use crate::support::{
    CommandOutput, SECRET, Scratch, build_jailed_probe_with_args, build_unconfined_probe,
    check_tool_installed, check_user_namespaces, chmod, for_each_arm, for_each_broker_arm,
    get_pinfold_path, get_probe_path, get_successful_attempts, wrap_in_namespace,
};

/// Creates a root directory from `entries`, which are separated by commas or lines. An entry is
/// `PATH`, `PATH -> TARGET`, `PATH = CONTENTS`, or `PATH!` for a file of mode 0600.
fn create_mock_root(entries: &str) -> Scratch {
    let scratch = Scratch::new();
    for name in ["lib", "lib64"] {
        scratch.create_symlink(format!("root/{name}"), format!("usr/{name}"));
    }
    for entry in split_list(entries) {
        let path = format!("root{}", entry.split([' ', '!']).next().unwrap());
        match entry.split_once(" -> ") {
            Some((_, target)) => scratch.create_symlink(&path, target),
            None => scratch.write_file(&path, entry.split_once(" = ").unwrap_or_default().1),
        };
        if entry.ends_with('!') {
            chmod(scratch.path(path), 0o600);
        }
    }
    scratch
}

fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

/// The mock root has the host's `/usr`, so that the host's programs run in it.
fn wrap_in_mock_root(scratch: &Scratch, command: &Command) -> Command {
    let [pinfold, probe] = [get_pinfold_path(), get_probe_path()];
    let [pinfold, probe] = [&pinfold, &probe].map(|path| path.parent().unwrap().display());
    let script = format!(
        "workspace=$PWD; mount --bind ../root ../root; cd ../root; mkdir -p old tmp
         for path in /usr /dev /proc $workspace {pinfold} {probe}; do
             mkdir -p .$path; mount --rbind $path .$path
         done
         pivot_root . old; cd $workspace"
    );
    wrap_in_namespace(scratch, &script, command)
}

/// Asserts that a jail with no grant can read the paths in `readable`, and that those in `hidden`
/// can be read only without a jail.
fn verify_layout(entries: &str, readable: &str, hidden: &str) {
    if !check_user_namespaces() || !check_tool_installed("/usr/sbin/pivot_root", "util-linux") {
        return;
    }
    let scratch = create_mock_root(entries);
    let to_attempts = |paths| Vec::from_iter(split_list(paths).map(|path| format!("read {path}")));
    let (readable, hidden) = (to_attempts(readable), to_attempts(hidden));
    let attempts = [&readable[..], &hidden].concat();
    let run_attempts =
        |probe| get_successful_attempts(wrap_in_mock_root(&scratch, &probe), &attempts);
    assert_eq!(run_attempts(build_unconfined_probe(&scratch)), attempts);
    for_each_arm(&[], |arm| {
        assert_eq!(run_attempts(build_jailed_probe_with_args(arm, &scratch, &[])), readable);
    });
}

#[test]
fn npm_settings_under_usr_are_readable_only_without_a_credential_or_by_name() {
    if !check_user_namespaces() {
        return;
    }
    let (path, scratch) = ("/usr/local/etc/npmrc", Scratch::new());
    let attempts = [format!("read {path}")];
    for_each_broker_arm(|arm| {
        for (text, flags, is_readable) in [
            ("fund=false", &[][..], true),
            ("//example.org/:_auth=dummy", &[], false),
            ("//example.org/:_auth=dummy", &["--read", path], true),
        ] {
            let script = format!("mount -t tmpfs tmpfs /usr/local/etc; echo {text} >{path}");
            let probe = build_jailed_probe_with_args(arm, &scratch, flags);
            let probe = wrap_in_namespace(&scratch, &script, &probe);
            let expected = if is_readable { &attempts[..] } else { &[] };
            assert_eq!(get_successful_attempts(probe, &attempts), expected, "{text} {flags:?}");
        }
    });
}

#[test]
fn the_baseline_covers_fedora() {
    verify_layout(
        "/etc/authselect/nsswitch.conf, /etc/authselect/system-auth
         /etc/nsswitch.conf -> /etc/authselect/nsswitch.conf
         /etc/fedora-release, /etc/system-release -> fedora-release
         /etc/pki/ca-trust/extracted/java/cacerts, /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
         /etc/pki/java/cacerts -> /etc/pki/ca-trust/extracted/java/cacerts
         /etc/java/jdk/lib/security/cacerts -> /etc/pki/java/cacerts
         /etc/pki/tls/certs/ca-bundle.crt -> /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
         /etc/pki/tls/certs/stunnel.pem!, /etc/pki/tls/private/localhost.key!
         /etc/ssl/certs -> ../pki/tls/certs, /etc/pki/tls/openssl.d/provider.conf
         /etc/man_db.conf, /etc/groff/site-tmac/man.local, /etc/m2.conf, /etc/bashrc
         /etc/chromium/chromium.conf, /etc/chromium/policies/managed/enrollment.json
         /etc/rpm/macros.dist, /etc/yum.repos.d/private.repo, /etc/shadow",
        "/etc/nsswitch.conf, /etc/system-release, /etc/java/jdk/lib/security/cacerts
         /etc/ssl/certs/ca-bundle.crt, /etc/pki/tls/openssl.d/provider.conf, /etc/man_db.conf
         /etc/groff/site-tmac/man.local, /etc/m2.conf, /etc/bashrc, /etc/chromium/chromium.conf
         /etc/rpm/macros.dist",
        "/etc/authselect/system-auth, /etc/ssl/certs/stunnel.pem, /etc/pki/tls/private/localhost.key
         /etc/chromium/policies/managed/enrollment.json, /etc/yum.repos.d/private.repo, /etc/shadow",
    );
}

#[test]
fn the_baseline_covers_arch() {
    verify_layout(
        "/etc/ca-certificates/extracted/tls-ca-bundle.pem
         /etc/ssl/certs/ca-certificates.crt -> ../../ca-certificates/extracted/tls-ca-bundle.pem
         /etc/java-openjdk/security/java.security, /etc/java21-openjdk/security/java.security
         /etc/arch-release, /etc/pacman.conf, /var/lib/pacman/local/bash-5/desc
         /etc/pacman.d/gnupg/secring.gpg!, /var/lib/iwd/home.psk, /nix/store/a-source/.env",
        "/etc/ssl/certs/ca-certificates.crt, /etc/java-openjdk/security/java.security
         /etc/java21-openjdk/security/java.security, /etc/arch-release, /etc/pacman.conf
         /var/lib/pacman/local/bash-5/desc",
        "/etc/pacman.d/gnupg/secring.gpg, /var/lib/iwd/home.psk, /nix/store/a-source/.env",
    );
}

#[test]
fn the_baseline_covers_alpine() {
    let files = "/etc/ld-musl-x86_64.path, /etc/alpine-release, /etc/terminfo/x/xterm, /etc/TZ
        /etc/apk/world, /etc/man.conf, /etc/php84/conf.d/00_curl.ini, /bin/busybox";
    verify_layout(
        &format!(
            "{files}, /bin/sh -> /bin/busybox, /etc/ssl/certs/ca-certificates.crt
             /etc/ssl/cert.pem -> certs/ca-certificates.crt, /etc/mtab -> ../proc/mounts
             /etc/apk/repositories, /etc/conf.d/service"
        ),
        &format!("{files}, /bin/sh, /etc/ssl/cert.pem, /etc/mtab"),
        "/etc/apk/repositories, /etc/conf.d/service",
    );
}

#[test]
fn the_baseline_covers_nixos() {
    verify_layout(
        "/nix/store/a-bash/bin/sh, /bin/sh -> /nix/store/a-bash/bin/sh
         /nix/store/b-system/sw -> /nix/store/a-bash, /run/current-system -> /nix/store/b-system
         /etc/static -> /nix/store/c-etc/etc, /nix/store/c-etc/etc/ssl/certs/ca-bundle.crt
         /etc/ssl/certs/ca-bundle.crt -> /etc/static/ssl/certs/ca-bundle.crt
         /nix/store/c-etc/etc/fonts/fonts.conf, /etc/fonts -> /etc/static/fonts
         /nix/store/c-etc/etc/profiles/per-user/me -> /nix/store/a-bash
         /etc/profiles/per-user/me -> /etc/static/profiles/per-user/me
         /etc/nixos/configuration.nix, /etc/nix/netrc, /run/secrets/key, /nix/var/nix/db/db.sqlite",
        "/bin/sh, /run/current-system/sw/bin/sh, /etc/ssl/certs/ca-bundle.crt, /etc/fonts/fonts.conf
         /etc/profiles/per-user/me/bin/sh",
        "/etc/nixos/configuration.nix, /etc/nix/netrc, /run/secrets/key, /nix/var/nix/db/db.sqlite",
    );
}

#[test]
fn the_baseline_omits_private_files_and_credentials() {
    let java = "/etc/java-17-openjdk";
    verify_layout(
        &format!(
            "{java}/security/java.security, {java}/management/jmxremote.password!
             {java}/management/key -> /etc/ssl/private/key, /etc/ssl/private/key
             /etc/ssl/openssl.cnf!, /etc/maven/m2.conf, /etc/maven/settings.xml, /etc/pip.conf
             /etc/gitconfig = [url \"https://me:dummy@example.org\"], /etc/wgetrc = tries = 1
             /etc/zsh/zshrc, /etc/zsh/zshenv = export SERVICE_API_KEY=dummy
             /etc/profile = PATH=/usr/bin, /etc/bash.bashrc = PATH=$PATH:/opt/bin"
        ),
        &format!(
            "{java}/security/java.security, /etc/maven/m2.conf, /etc/wgetrc, /etc/zsh/zshrc
             /etc/bash.bashrc"
        ),
        &format!(
            "{java}/management/jmxremote.password, {java}/management/key, /etc/ssl/openssl.cnf
             /etc/maven/settings.xml, /etc/pip.conf, /etc/gitconfig, /etc/zsh/zshenv, /etc/profile"
        ),
    );
}

#[test]
fn a_symlink_in_var_cannot_extend_the_baseline() {
    verify_layout(
        "/srv/private/key, /var/cache/man -> /srv/private, /var/lib/dpkg/status
         /var/lib/rpm -> /usr/bin",
        "/var/lib/dpkg/status, /var/lib/rpm/env",
        "/var/cache/man/key, /srv/private/key",
    );
}

#[test]
fn the_git_profile_forwards_the_settings_of_an_omitted_system_file() {
    if !check_user_namespaces() || !check_tool_installed("/usr/bin/git", "git") {
        return;
    }
    let scratch = Scratch::new();
    scratch
        .write_file("etc/gitconfig", format!("[user]\nname = Ada\n[http]\nextraHeader = {SECRET}"));
    for_each_arm(&[Guarantee::Denies], |arm| {
        let list_settings = |flags| {
            let mut command = arm.build_command(&scratch, flags);
            command.args(["git", "config", "--list"]);
            let mut command = wrap_in_namespace(&scratch, "mount --bind ../etc /etc", &command);
            CommandOutput::capture(&mut command).expect_success()
        };
        let settings = list_settings(&["--write=.", "--profile=git"]);
        assert!(settings.contains("user.name=Ada") && !settings.contains(SECRET), "{settings}");
        assert!(
            list_settings(&["--write=.", "--profile=git", "--read=/etc/gitconfig"])
                .contains(SECRET)
        );
    });
}
