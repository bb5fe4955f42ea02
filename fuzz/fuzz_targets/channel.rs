//! Fuzzes the decoding of messages between the engine and the stage.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pinfold::fuzz::channel(bytes));
