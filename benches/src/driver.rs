//! The client of a driver script, which times calls to a language package.
//!
//! A driver reads one request from each line of its stdin, and replies with a line that has the
//! elapsed seconds, or else an error message. Except for `perform`, its policy is a write grant on
//! its working directory.
//!
//! | request | what it times |
//! | --- | --- |
//! | `dispatch ARM`, `dispatch spares` | `/bin/true` with its output captured; `spares` is `native` with two spares |
//! | `peer NAME` | the same through a peer's package |
//! | `plain-read FILE`, `guarded-read FILE` | reading the file, as the mean of many calls |
//! | `perform OPERATION` | an operation of the scale suite |

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::Options;
use crate::measure::BenchmarkCase;

#[derive(Clone, Copy)]
pub enum Language {
    Python,
    Node,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Language::Python => "Python",
            Language::Node => "Node.js",
        }
    }

    /// The directory in which `benches/run` has installed the package and its driver.
    pub fn get_directory(self, options: &Options) -> Option<&Path> {
        match self {
            Language::Python => options.python.as_deref(),
            Language::Node => options.node.as_deref(),
        }
    }
}

pub struct Driver {
    /// The package's `pinfold-stage`.
    pub stage: PathBuf,
    process: RefCell<(Child, BufReader<ChildStdout>)>,
}

impl Driver {
    /// Starts the driver in the current directory.
    pub fn start(options: &Options, language: Language) -> Result<Driver> {
        let directory = (language.get_directory(options))
            .with_context(|| format!("the {} package's directory is not given", language.name()))?;
        let (program, script, peers, stage) = match language {
            Language::Python => ("/usr/bin/python3", "python.py", "../python", "pinfold/bin"),
            Language::Node => ("node", "node.mjs", "../npm", "node_modules/pinfold/native"),
        };
        let mut command = Command::new(directory.join(program));
        command.arg(directory.join(script)).arg(options.peers.join(peers));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.context("cannot start the driver")?;
        let replies = BufReader::new(child.stdout.take().context("no stdout")?);
        let stage = directory.join(stage).join("pinfold-stage");
        Ok(Driver { stage, process: RefCell::new((child, replies)) })
    }

    pub fn build_case(&self, name: &str, request: String) -> BenchmarkCase<'_> {
        BenchmarkCase::new(name, move || {
            let ((child, replies), mut reply) = (&mut *self.process.borrow_mut(), String::new());
            let stdin = child.stdin.as_mut().context("no stdin")?;
            stdin.write_all(format!("{request}\n").as_bytes())?;
            ensure!(replies.read_line(&mut reply)? > 0, "the driver exited");
            let reply = reply.trim();
            reply.parse().map(Duration::from_secs_f64).map_err(|_| anyhow!("{reply}"))
        })
    }
}

impl Drop for Driver {
    /// `wait` closes the driver's stdin, which makes it exit.
    fn drop(&mut self) {
        let _ = self.process.get_mut().0.wait();
    }
}
