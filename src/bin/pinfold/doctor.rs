//! `pinfold doctor`.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pinfold::{Policy, Sandbox, Syntax};

use crate::args::Doctor;
use crate::output::{os_error, print_json, print_stdout};
use crate::{EXIT_NEGATIVE, Outcome};

pub fn run_doctor(args: Doctor) -> Outcome {
    if args.apparmor {
        let executable =
            std::env::current_exe().map_err(|cause| os_error("find this program", cause))?;
        return print_stdout(format_apparmor_profile(&executable)).map(|()| 0);
    }
    let sandbox = Sandbox::new(Policy::new().freeze()?);
    let diagnosis = args.bwrap.into_iter().fold(sandbox, Sandbox::bwrap).doctor();
    if args.json {
        print_json(&diagnosis)
    } else {
        print_stdout(diagnosis.render(Syntax::CommandLine))
    }?;
    Ok(if diagnosis.auto.is_some() { 0 } else { EXIT_NEGATIVE })
}

/// Returns an unconfined profile whose only effect is to let `program` create user namespaces.
fn format_apparmor_profile(program: &Path) -> String {
    // AppArmor reads the path as a glob, and root loads the profile, so escape special bytes.
    let mut path = String::new();
    for &byte in program.as_os_str().as_bytes() {
        let _ = match byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
            true => write!(path, "{}", byte as char),
            false => write!(path, "\\x{byte:02x}"),
        };
    }
    format!(
        "# Lets the executable at this path create user namespaces.\n\
         abi <abi/4.0>,\n\
         include <tunables/global>\n\n\
         profile pinfold \"{path}\" flags=(unconfined) {{\n  \
           userns,\n\n  \
           include if exists <local/pinfold>\n\
         }}\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_widen_the_profile() {
        let profile = format_apparmor_profile("/opt/*\" {\n/pinfold".as_ref());
        assert!(profile.contains(r#"profile pinfold "/opt/\x2a\x22\x20\x7b\x0a/pinfold" flags"#));
    }
}
