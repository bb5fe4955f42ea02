//! `pinfold run --learn`.

use std::path::PathBuf;

use pinfold::{Explanation, Grants, Learner, Policy, PolicyFile, Result, Syntax, printable};

use crate::output::print_diagnostic;

pub struct RunLearner {
    path: PathBuf,
    file: PolicyFile,
    learner: Learner,
}

impl RunLearner {
    pub fn new(path: PathBuf, policy: Policy) -> Result<RunLearner> {
        let file = PolicyFile::new(&path)?;
        Ok(RunLearner { learner: Learner::new(file.protect(policy))?, file, path })
    }

    pub fn grants(&self) -> Grants {
        self.learner.grants().clone()
    }

    /// A command that failed may have stopped early, so its policy replaces no file.
    pub fn finish(mut self, explanation: &Explanation, is_success: bool) -> Result<()> {
        self.learner.add_observations(explanation.observations());
        let (learned, path) = (self.learner.learn()?, printable(&self.path));
        let print_unsaved = |reason: &str| {
            let text = learned.to_toml()?;
            let lines = text.lines().map(|line| format!("\n  {}", printable(line)));
            let text: String = lines.collect();
            print_diagnostic(format_args!("{reason}; the learned policy is:{text}"));
            Ok(())
        };
        if !is_success && self.file.exists() {
            return print_unsaved(&format!("the command failed, so {path} is unchanged"));
        }
        if let Err(error) = self.file.save(&learned) {
            return print_unsaved(&format!("{path} is unchanged")).and(Err(error));
        }
        for warning in &learned.warnings {
            print_diagnostic(format_args!("warning: {}", warning.render(Syntax::CommandLine)));
        }
        if !is_success {
            print_diagnostic(format_args!(
                "warning: the command failed, so {path} may be incomplete"
            ));
        }
        Ok(())
    }
}
