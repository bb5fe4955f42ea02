//! Checkpoints: recording a run, showing its changes, and rolling it back.

mod conflicts;
mod crashes;
mod diff;
mod fixture;
mod git_apply;
mod library;
mod limits;
mod property;
mod recording;
mod snapshot;
mod store;
mod stored;
