//! The flags that several subcommands share, and the values that flags take.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use clap::ValueHint::AnyPath;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use pinfold::{Arm, Grants, Guarantee, Net, Policy, PolicyError, Profile, Sandbox};

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Policy")]
pub struct PolicyFlags {
    /// Allow reading and listing PATH; also executing, unless --exec is used
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    read: Vec<OsString>,
    /// Like --read, and also allow creating, modifying, renaming and deleting
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    write: Vec<OsString>,
    /// Allow reading and executing PATH; if used, no other program can start
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    exec: Vec<OsString>,
    /// Deny all access to PATH, even inside an allowed directory
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    deny: Vec<OsString>,
    /// Deny modifying PATH, even inside a writable directory
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    deny_write: Vec<OsString>,
    /// Like --deny, but an existing file reads as empty, for tools that load .env
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    redact: Vec<OsString>,
    /// Exempt PATH from --deny, --deny-write and --redact; it grants nothing
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    except: Vec<OsString>,
    /// Allow connecting to a Unix socket
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    connect: Vec<OsString>,
    /// Allow using a device node
    #[arg(long, value_name = "PATH", value_hint = AnyPath)]
    device: Vec<OsString>,
    /// Whether the host's network can be reached; off by default
    #[arg(long, value_parser = choice_parser(Net::ALL, Net::name))]
    pub net: Option<Net>,
    /// Allow TCP to a host, such as example.com (ports 80 and 443), '*.example.com:22' or localhost:5432
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<String>,
    /// Deny a host, whatever is allowed
    #[arg(long, value_name = "HOST[:PORT]")]
    deny_host: Vec<String>,
    /// Forward a port of the host's loopback to the jail
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<String>,
    /// Add the built-in policy for a toolchain
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = choice_parser(Profile::ALL, Profile::name))]
    profile: Vec<Profile>,
    /// Pass an environment variable to the command, or set it; NAME may be a pattern, such as 'AWS_*'
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set HOME to a writable directory for this project, which persists between runs
    #[arg(long)]
    private_home: bool,
    /// Add the rules in a TOML file, whose keys have the names of these flags
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Allow only what this policy file also allows
    #[arg(long, value_name = "FILE")]
    within: Vec<PathBuf>,
    /// Omit the default access to /usr, parts of /etc, basic devices, /proc and /tmp
    #[arg(long)]
    no_system: bool,
    /// Deny DOS device names, such as nul.txt, in `why` and the file API
    #[arg(long)]
    portable_names: bool,
}

impl PolicyFlags {
    pub fn freeze(self) -> pinfold::Result<Grants> {
        self.build_policy()?.freeze()
    }

    pub fn build_policy(self) -> pinfold::Result<Policy> {
        let mut policy = Policy::new().system(!self.no_system).portable_names(self.portable_names);
        policy = self.read.into_iter().fold(policy, Policy::read);
        policy = self.write.into_iter().fold(policy, Policy::write);
        policy = self.exec.into_iter().fold(policy, Policy::exec);
        policy = self.deny.into_iter().fold(policy, Policy::deny);
        policy = self.deny_write.into_iter().fold(policy, Policy::deny_write);
        policy = self.redact.into_iter().fold(policy, Policy::redact);
        policy = self.except.into_iter().fold(policy, Policy::except);
        policy = self.connect.into_iter().fold(policy, Policy::connect);
        policy = self.device.into_iter().fold(policy, Policy::device);
        policy = self.allow_host.into_iter().fold(policy, Policy::allow_host);
        policy = self.deny_host.into_iter().fold(policy, Policy::deny_host);
        policy = self.publish.into_iter().fold(policy, Policy::publish);
        policy = self.profile.into_iter().fold(policy, Policy::profile);
        policy = self.env.into_iter().fold(policy, Policy::env);
        policy = policy.private_home(self.private_home);
        for file in self.policy {
            policy = policy.merge(Policy::from_file(file)?);
        }
        // Set last, so that the flag overrides a policy file.
        policy = self.net.into_iter().fold(policy, Policy::net);
        for file in self.within {
            policy = policy.within(Policy::from_file(file)?);
        }
        Ok(policy)
    }
}

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Host")]
pub struct HostFlags {
    /// The sandbox implementation; auto selects the first that enforces the policy
    #[arg(long, value_parser = arm_parser())]
    arm: Option<ArmChoice>,
    /// Disable a protection, to run on a host that lacks it (see `pinfold doctor`)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = choice_parser(Guarantee::ALL, Guarantee::name))]
    allow_missing: Vec<Guarantee>,
    /// Refuse what the broker would emulate: process settings in /proc and, on the landlock arm,
    /// ptys, shared memory, tmpfile and the loopback
    #[arg(long)]
    no_emulation: bool,
    /// Use this bubblewrap executable instead of the installed one
    #[arg(long, value_name = "PATH")]
    bwrap: Option<PathBuf>,
}

/// `None` is `auto`.
type ArmChoice = Option<Arm>;

impl HostFlags {
    pub fn build_sandbox(self) -> Sandbox {
        let sandbox = self.arm.flatten().into_iter().fold(Sandbox::default(), Sandbox::arm);
        let sandbox = self.allow_missing.into_iter().fold(sandbox, Sandbox::allow_missing);
        let sandbox = sandbox.emulation(!self.no_emulation);
        self.bwrap.into_iter().fold(sandbox, Sandbox::bwrap)
    }
}

fn arm_parser() -> impl TypedValueParser<Value = ArmChoice> {
    let names = ["auto"].into_iter().chain(Arm::ALL.iter().map(|arm| arm.name()));
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

/// Parses one of `all` by its `name`.
pub fn choice_parser<T>(all: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = PolicyError> + Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(|name| name.parse())
}

/// Parses a duration with units, or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| !time.is_zero())
        .ok_or("expected a duration above zero, such as 500ms, 30s or 1h30m")
}

/// Parses a number of bytes, with an optional unit that is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let scale = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    };
    let bytes = scale.and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale));
    bytes.ok_or("expected a whole number with an optional unit, such as 512M or 4G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_in_powers_of_1024_and_never_wraps() {
        assert_eq!(["7", "2k", "3MiB"].map(parse_size), [7, 2048, 3 << 20].map(Ok));
        for invalid in ["", "M", "-1", "1.5G", "1 G", "16777216T", "1é"] {
            assert!(parse_size(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn a_bare_time_is_in_seconds() {
        let expected = [2000, 500, 90_000].map(|ms| Ok(Duration::from_millis(ms)));
        assert_eq!(["2", "0.5", "1m30s"].map(parse_duration), expected);
        for invalid in ["", "0", "0s", "-1", "inf", "nan", "soon"] {
            assert!(parse_duration(invalid).is_err(), "{invalid}");
        }
    }
}
