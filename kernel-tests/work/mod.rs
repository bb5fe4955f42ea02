//! Real toolchains and git under the profiles, and the manual's examples.

mod builds;
mod dotenv;
mod git;
mod git_settings;
mod installed_programs;
mod java;
mod manual;
mod package_managers;
mod private_home;
mod remedies;
mod toolchain_profiles;
mod tools;
mod usage_errors;
mod worktrees;
