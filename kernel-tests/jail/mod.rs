//! Jails, on every arm.

mod absent_grants;
mod ancestors;
mod bad_input;
mod bwrap_binaries;
mod check_report;
mod created_events;
mod deferred_grants;
mod distributions;
mod exit_status;
mod fixtures;
mod foreign_ids;
mod grants;
mod guarantees;
mod guard_equivalence;
#[cfg(feature = "stage")]
mod helpers;
mod journal_show;
mod layout;
mod magic_links;
mod pins;
mod private_resources;
mod process_settings;
mod races;
mod replaced_baseline;
mod restricted_hosts;
mod scale;
mod setup_failures;
mod stage;
mod subcommands;
mod untrusted_text;
