//! The stage alone, for engines that cannot call `pinfold::init`. `build.rs` links it statically.

#![allow(
    linker_messages,
    reason = "GNU ld warns about glibc's name service functions, which the stage never calls"
)]

fn main() -> ! {
    pinfold::run_stage_executable()
}
