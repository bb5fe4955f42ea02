//! `pinfold._native`, which translates between the Rust crate and the Python package.
//!
//! `python/pinfold/_native.pyi` declares its interface. Every call into the crate goes through
//! [`call::call_detached`].

mod call;
mod checkpoint;
mod child;
mod command;
mod communicate;
mod guard;
mod journal;
mod pipes;
mod policy;
mod sandbox;
mod sys;
mod value;

use pyo3::pymodule;

#[pymodule]
mod _native {
    #[cfg(debug_assertions)]
    #[pymodule_export]
    use super::call::trigger_panic;
    #[pymodule_export]
    use super::{
        checkpoint::{Checkpoint, Diff, Recording, Store},
        child::Child,
        command::{Command, parse_run_status},
        guard::Guard,
        journal::{JournalReader, verify_journal},
        pipes::release_inherited_pipes,
        policy::Policy,
        sandbox::Sandbox,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
