//! Remedies for errors and warnings, as data that each front end renders in its own syntax.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::access::Access;
use crate::escape::{printable_json, quoted};

/// The notation in which a [`Remedy`] is rendered. `Display` always uses [`Syntax::Rust`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Syntax {
    /// Calls to this library, such as `Policy::read("/srv")`.
    Rust,
    /// Arguments of the `pinfold` command, such as `--read /srv`, quoted for a shell.
    CommandLine,
    /// Calls to the Python package, such as `Policy(read=["/srv"])`.
    Python,
    /// Calls to the Node.js package, such as `new Policy({ read: ["/srv"] })`.
    JavaScript,
}

/// A change to pinfold's configuration, or a use of its API, that resolves a problem.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Add a grant.
    Grant(Access, PathBuf),
    /// Add a `deny`.
    Deny(PathBuf),
    /// Add a `deny-write`.
    DenyWrite(PathBuf),
    /// Replace the `deny` of this file with a `redact`.
    Redact(PathBuf),
    /// Add the profile with this name.
    Profile(&'static str),
    /// Enable the network.
    EnableNetwork,
    /// Add an `allow-host`.
    AllowHost(String),
    /// Select the arm with this name.
    Arm(&'static str),
    /// Waive the guarantee with this name.
    AllowMissing(&'static str),
    /// Set the command's working directory.
    SetWorkingDirectory,
    /// Set the path of the bwrap executable.
    SetBwrapPath,
    /// Run this command line with `sh -c`.
    RunInShell(OsString),
    /// Probe which arms work on this host.
    RunDoctor,
    /// Load an AppArmor profile that allows the executable to create user namespaces.
    InstallAppArmorProfile,
}

impl Remedy {
    /// Returns the flag or the call that applies this remedy.
    pub fn render(&self, syntax: Syntax) -> String {
        match syntax {
            Syntax::Rust => self.render_rust(),
            Syntax::CommandLine => self.render_command_line(),
            Syntax::Python => self.render_python(),
            Syntax::JavaScript => self.render_javascript(),
        }
    }

    fn render_python(&self) -> String {
        let quote = |text: &dyn AsRef<OsStr>| match text.as_ref().to_str() {
            Some(text) => quote_as_json(text),
            None => format!("b\"{}\"", text.as_ref().as_bytes().escape_ascii()),
        };
        match self {
            Remedy::Grant(access, path) => format!("Policy({access}=[{}])", quote(path)),
            Remedy::Deny(path) => format!("Policy(deny=[{}])", quote(path)),
            Remedy::DenyWrite(path) => format!("Policy(deny_write=[{}])", quote(path)),
            Remedy::Redact(path) => format!("Policy(redact=[{}])", quote(path)),
            Remedy::Profile(name) => format!(r#"Policy(profile=["{name}"])"#),
            Remedy::EnableNetwork => r#"Policy(net="on")"#.into(),
            Remedy::AllowHost(rule) => format!("Policy(allow_host=[{}])", quote(rule)),
            Remedy::Arm(name) => format!(r#"Sandbox(arm="{name}")"#),
            Remedy::AllowMissing(name) => format!(r#"Sandbox(allow_missing=["{name}"])"#),
            Remedy::SetWorkingDirectory => "cwd=path".into(),
            Remedy::SetBwrapPath => "Sandbox(bwrap=path)".into(),
            Remedy::RunInShell(_) => "shell=True".into(),
            Remedy::RunDoctor => "pinfold.doctor()".into(),
            Remedy::InstallAppArmorProfile => describe_apparmor_profile("pinfold-stage"),
        }
    }

    fn render_javascript(&self) -> String {
        let policy = |key: &str, text: &dyn AsRef<OsStr>| {
            let literal = match text.as_ref().to_str() {
                Some(text) => quote_as_json(text),
                None => {
                    format!(r#"Buffer.from("{}", "hex")"#, hex::encode(text.as_ref().as_bytes()))
                }
            };
            format!("new Policy({{ {key}: [{literal}] }})")
        };
        let sandbox = |option: &str| format!("new Sandbox(policy, {{ {option} }})");
        match self {
            Remedy::Grant(access, path) => policy(access.name(), path),
            Remedy::Deny(path) => policy("deny", path),
            Remedy::DenyWrite(path) => policy("denyWrite", path),
            Remedy::Redact(path) => policy("redact", path),
            Remedy::Profile(name) => policy("profile", name),
            Remedy::EnableNetwork => r#"new Policy({ net: "on" })"#.into(),
            Remedy::AllowHost(rule) => policy("allowHost", rule),
            Remedy::Arm(name) => sandbox(&format!(r#"arm: "{name}""#)),
            Remedy::AllowMissing(name) => sandbox(&format!(r#"allowMissing: ["{name}"]"#)),
            Remedy::SetWorkingDirectory => "{ cwd: path }".into(),
            Remedy::SetBwrapPath => sandbox("bwrap: path"),
            Remedy::RunInShell(_) => "{ shell: true }".into(),
            Remedy::RunDoctor => "await sandbox.doctor()".into(),
            Remedy::InstallAppArmorProfile => describe_apparmor_profile("pinfold-stage"),
        }
    }

    fn render_rust(&self) -> String {
        match self {
            Remedy::Grant(access, path) => format!("Policy::{access}({path:?})"),
            Remedy::Deny(path) => format!("Policy::deny({path:?})"),
            Remedy::DenyWrite(path) => format!("Policy::deny_write({path:?})"),
            Remedy::Redact(path) => format!("Policy::redact({path:?})"),
            Remedy::Profile(name) => format!("Policy::profile(Profile::{})", to_variant_name(name)),
            Remedy::EnableNetwork => "Policy::net(Net::On)".into(),
            Remedy::AllowHost(rule) => format!("Policy::allow_host({rule:?})"),
            Remedy::Arm(name) => format!("Sandbox::arm(Arm::{})", to_variant_name(name)),
            Remedy::AllowMissing(name) => {
                format!("Sandbox::allow_missing(Guarantee::{})", to_variant_name(name))
            }
            Remedy::SetWorkingDirectory => "Command::current_dir(path)".into(),
            Remedy::SetBwrapPath => "Sandbox::bwrap(path)".into(),
            Remedy::RunInShell(line) => format!(r#"Sandbox::command("sh").args(["-c", {line:?}])"#),
            Remedy::RunDoctor => "Sandbox::doctor()".into(),
            Remedy::InstallAppArmorProfile => describe_apparmor_profile("this executable"),
        }
    }

    fn render_command_line(&self) -> String {
        match self {
            Remedy::Grant(access, path) => format!("--{access} {}", quoted(path)),
            Remedy::Deny(path) => format!("--deny {}", quoted(path)),
            Remedy::DenyWrite(path) => format!("--deny-write {}", quoted(path)),
            Remedy::Redact(path) => format!("--redact {}", quoted(path)),
            Remedy::Profile(name) => format!("--profile {name}"),
            Remedy::EnableNetwork => "--net on".into(),
            Remedy::AllowHost(rule) => format!("--allow-host {}", quoted(rule)),
            Remedy::Arm(name) => format!("--arm {name}"),
            Remedy::AllowMissing(name) => format!("--allow-missing {name}"),
            Remedy::SetWorkingDirectory => "--cwd DIR".into(),
            Remedy::SetBwrapPath => "--bwrap PATH".into(),
            Remedy::RunInShell(line) => format!("-- sh -c {}", quoted(line)),
            Remedy::RunDoctor => "pinfold doctor".into(),
            Remedy::InstallAppArmorProfile => {
                "pinfold doctor --apparmor | sudo tee /etc/apparmor.d/pinfold && \
                 sudo apparmor_parser -r /etc/apparmor.d/pinfold"
                    .into()
            }
        }
    }
}

fn describe_apparmor_profile(executable: &str) -> String {
    format!("a profile for {executable} with `flags=(unconfined)` and the rule `userns,`")
}

/// Returns a string literal that is valid in Python and JavaScript, and safe for a terminal.
fn quote_as_json(text: &str) -> String {
    printable_json(&serde_json::Value::from(text).to_string()).to_string()
}

/// Converts a kebab-case `name` to the CamelCase name of its enum variant.
fn to_variant_name(name: &str) -> String {
    let mut variant = String::new();
    for word in name.split('-') {
        let mut characters = word.chars();
        variant.extend(characters.next().map(|first| first.to_ascii_uppercase()));
        variant.extend(characters);
    }
    variant
}

/// One way to resolve an error or a warning.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hint {
    /// The advice, which contains no flag and no call.
    pub text: String,
    /// The setting that applies the advice, if pinfold has one.
    pub remedy: Option<Remedy>,
}

impl Hint {
    pub(crate) fn new(text: impl Into<String>, remedy: Remedy) -> Hint {
        Hint { text: text.into(), remedy: Some(remedy) }
    }

    /// Returns the text, followed by the remedy in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        match &self.remedy {
            Some(remedy) => format!("{}: {}", self.text, remedy.render(syntax)),
            None => self.text.clone(),
        }
    }
}

impl From<String> for Hint {
    fn from(text: String) -> Hint {
        Hint { text, remedy: None }
    }
}

impl From<&str> for Hint {
    fn from(text: &str) -> Hint {
        text.to_owned().into()
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(Syntax::Rust))
    }
}

/// Appends one indented `hint:` line to `message` for each of `hints`.
pub(crate) fn append_hints(mut message: String, hints: &[Hint], syntax: Syntax) -> String {
    for hint in hints {
        let _ = write!(message, "\n  hint: {}", hint.render(syntax));
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_syntax_quotes_and_escapes_a_path() {
        let hint = Hint::new("grant it", Remedy::Grant(Access::Read, "/a b\x1b".into()));
        assert_eq!(hint.to_string(), r#"grant it: Policy::read("/a b\u{1b}")"#);
        assert_eq!(hint.render(Syntax::CommandLine), r"grant it: --read $'/a b\x1b'");
        assert_eq!(hint.render(Syntax::Python), r#"grant it: Policy(read=["/a b\u001b"])"#);
        let expected = r#"grant it: new Policy({ read: ["/a b\u001b"] })"#;
        assert_eq!(hint.render(Syntax::JavaScript), expected);
    }

    #[test]
    fn a_path_that_is_not_utf8_is_rendered_as_bytes() {
        let remedy = Remedy::DenyWrite(OsStr::from_bytes(b"/\xff").into());
        assert_eq!(remedy.render(Syntax::Python), r#"Policy(deny_write=[b"/\xff"])"#);
        let expected = r#"new Policy({ denyWrite: [Buffer.from("2fff", "hex")] })"#;
        assert_eq!(remedy.render(Syntax::JavaScript), expected);
    }

    #[test]
    fn a_name_is_rendered_as_its_rust_variant() {
        assert_eq!(Remedy::Arm("native").render(Syntax::Rust), "Sandbox::arm(Arm::Native)");
        assert_eq!(to_variant_name("two-words"), "TwoWords");
    }
}
