//! Fuzzes the decoding of a brokered system call's register and memory arguments.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pinfold::fuzz::broker_arguments(bytes));
