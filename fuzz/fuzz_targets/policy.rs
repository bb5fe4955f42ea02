//! Checks that any input either freezes, or yields a policy error with a valid line number and no
//! control characters.
#![no_main]

use pinfold::{Error, Policy};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let freeze = |text: &str| Policy::from_toml(text)?.cwd("/").home("/").freeze();
    match freeze(text) {
        Ok(grants) => assert_eq!(freeze(&format!("{text}\n")).unwrap().digest(), grants.digest()),
        Err(Error::Policy(error)) => {
            assert!((1..=text.split('\n').count()).contains(&error.line.unwrap()));
            assert!(!error.message.contains(|c: char| c.is_control() && c != '\n'));
        }
        Err(other) => panic!("{other}"),
    }
});
