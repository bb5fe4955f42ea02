//! `pinfold check` and `pinfold why`: inspecting a policy.

use pinfold::{Access, AccessVerdict, ConnectionVerdict, Notice, Remedy, Syntax, printable};

use crate::args::{Check, Why};
use crate::output::{print_diagnostic, print_json, print_stdout};
use crate::{EXIT_NEGATIVE, Outcome};

pub fn run_check(args: Check) -> Outcome {
    let report = args.host.build_sandbox().with_grants(args.policy.freeze()?).check()?;
    if args.json { print_json(&report) } else { print_stdout(report.to_string()) }?;
    for notice in &report.notices {
        print_diagnostic(format_args!("warning: {}", notice.render(Syntax::CommandLine)));
    }
    Ok(if args.strict && report.notices.iter().any(Notice::is_finding) { EXIT_NEGATIVE } else { 0 })
}

pub fn run_why(Why { access, path, policy, host }: Why) -> Outcome {
    if let Some(destination) =
        path.to_str().filter(|text| access == Access::Connect && is_host(text))
    {
        let ConnectionVerdict { is_allowed, destination, rule, .. } =
            ConnectionVerdict::new(&policy.freeze()?, destination)?;
        let (status, verdict) = describe_verdict(is_allowed);
        print_stdout(format!("{verdict}: connect {destination}\n  rule: {rule}\n"))?;
        return Ok(status);
    }
    let AccessVerdict { is_allowed, path, rule, remedies, notice, .. } =
        host.build_sandbox().with_grants(policy.freeze()?).check_access(access, path)?;
    let (status, verdict) = describe_verdict(is_allowed);
    let format_remedy =
        |remedy: &Remedy| format!("  to grant: {}\n", remedy.render(Syntax::CommandLine));
    let remedies: String = remedies.iter().map(format_remedy).collect();
    print_stdout(format!("{verdict}: {access} {}\n  rule: {rule}\n{remedies}", printable(&path)))?;
    if let Some(notice) = notice {
        print_diagnostic(format_args!("warning: {}", notice.render(Syntax::CommandLine)));
    }
    Ok(status)
}

fn describe_verdict(is_allowed: bool) -> (u8, &'static str) {
    if is_allowed { (0, "allowed") } else { (EXIT_NEGATIVE, "denied") }
}

/// Any socket file can be written with a directory, as in `./a:1`.
fn is_host(text: &str) -> bool {
    let is_file = || {
        text.starts_with(['~', '$'])
            || text.ends_with(".sock")
            || text.ends_with(".socket")
            || std::fs::symlink_metadata(text).is_ok()
    };
    text.contains("://") || (!text.contains('/') && (text.contains(':') || !is_file()))
}
