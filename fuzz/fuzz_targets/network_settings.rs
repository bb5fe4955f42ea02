//! Fuzzes the parsers of host rules, proxy variables, `resolv.conf` and `hosts`.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| pinfold::fuzz::network_settings(text));
