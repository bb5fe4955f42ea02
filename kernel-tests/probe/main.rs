//! The probe: a program that tests run in a jail, to make system calls that a shell cannot. Its
//! first argument selects a mode.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod broker;
mod enforcement;
mod memory;
mod network;
mod private;
mod workload;

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (mode, args) = args.split_first().expect("the first argument must name a mode");
    let is_known = enforcement::run(mode, args)
        || broker::run(mode, args)
        || memory::run(mode, args)
        || network::run(mode, args)
        || private::run(mode, args)
        || workload::run(mode, args);
    assert!(is_known, "unknown mode: {mode}");
}
