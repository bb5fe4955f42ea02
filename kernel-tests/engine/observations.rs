//! The library exposes the typed observations behind an explanation.

use pinfold::{Access, Observation, Stdio};

use crate::support::{Scratch, for_each_broker_arm};

#[test]
fn an_explanation_lists_allowed_and_denied_accesses() {
    for_each_broker_arm(|arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/public", "text").write_file("ws/private", "text");
        let (public, private) = (scratch.path("ws/public"), scratch.path("ws/private"));
        let sandbox = arm.create_sandbox(scratch.policy().read(&scratch.workspace).deny(&private));
        let mut command = sandbox.command("cat");
        command.args([&public, &private]).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.explain(true).spawn().unwrap();
        assert!(!child.wait().unwrap().success());

        let explanation = child.explanation();
        let observations = explanation.observations();
        let is_public_read = |observation: &Observation| matches!(observation, Observation::Access { access: Access::Read, path, .. } if *path == public);
        assert!(observations.iter().any(is_public_read), "{observations:?}");
        let denied_paths = observations.iter().filter_map(|observation| match observation {
            Observation::Denied(denial) => Some(&denial.path),
            _ => None,
        });
        assert_eq!(Vec::from_iter(denied_paths), [&private]);
        assert_eq!(explanation.to_string().matches("ws/private").count(), 1, "{explanation}");
    });
}
