//! `why`, `--explain` and `--learn` agree with what a jail does.

mod builds;
mod explain;
mod learn;
mod property;
mod why;
