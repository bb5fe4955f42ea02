//! Translates between pinfold's Rust API and JSON values, for the Python and Node.js packages.
//!
//! Input keys are spelled as in the calling language: `deny_write` or `denyWrite`. A `null` value
//! is the same as an absent key. Output keys are in snake case. An OS string is a JSON string, or
//! `{"hex": …}` if it is not UTF-8, as in the journal. The packages' tests cover this crate.

pub mod checkpoint;
mod input;
pub mod journal;
mod options;
mod policy;
mod text;
mod views;

pub use input::{invalid_input, parse};
pub use options::{CommandOptions, SandboxOptions};
pub use policy::build_policy;
pub use text::{Text, encode_text};
pub use views::{
    describe_connection, describe_diagnosis, describe_error, describe_explanation, describe_notice,
    describe_report, describe_status, describe_verdict,
};
