//! Fuzzes the parsers of what a command sends to the relay: HTTP and TLS prefaces, and DNS queries.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pinfold::fuzz::traffic(bytes));
