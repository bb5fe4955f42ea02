//! A policy serializes to what the parser reads.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pinfold::Policy;

use crate::support::{Scratch, assert_contains, check_property, expect_policy_error};

const EVERY_KEY: &str = r#"
read = ["src", "~/a b", "data/*.csv"]
write = ["out/"]
exec = ["/usr/bin"]
deny = ["**/*.pem"]
deny-write = ["out/keep"]
redact = [".env"]
except = ["public.pem"]
connect = ["app.sock"]
device = ["/dev/kvm"]
net = "filtered"
allow-host = ["*.a.test:22"]
deny-host = ["ads.a.test"]
publish = ["8080:3000"]
profile = ["go", "node"]
env = ["B=1", "A", "B=2"]
private-home = true
system = false
portable-names = true

[[within]]
deny = ["src/private"]
unrestricted = true

[[within]]
write = ["/"]
net = "on"
"#;

#[test]
fn every_key_survives_toml_and_json() {
    let (scratch, policy) = (Scratch::new(), Policy::from_toml(EVERY_KEY).unwrap());
    let from_json = serde_json::from_str(&serde_json::to_string(&policy).unwrap()).unwrap();
    let from_toml = Policy::from_toml(&policy.to_toml().unwrap()).unwrap();
    let get_digest = |policy| scratch.policy().merge(policy).freeze().unwrap().digest().to_owned();
    for copy in [from_json, from_toml] {
        let table: toml::Table = copy.to_toml().unwrap().parse().unwrap();
        assert_eq!(table, EVERY_KEY.parse().unwrap());
        assert_eq!(get_digest(copy), get_digest(policy.clone()));
    }
    assert_eq!(Policy::new().to_toml().unwrap(), "");
}

#[test]
fn any_text_stays_one_entry() {
    check_property(300, "(?s)[\"'\\\\\n\r\t\x00\x7f#=\\[\\] ]{0,6}.{0,6}", |text: String| {
        let parsed = Policy::from_toml(&Policy::new().deny(&text).to_toml().unwrap()).unwrap();
        assert_eq!(serde_json::to_value(parsed).unwrap(), serde_json::json!({ "deny": [text] }));
    });
}

#[test]
fn invalid_input_is_an_error_that_names_its_key() {
    for (json, expected) in [
        (r#"{"denny": []}"#, "did you mean `deny`"),
        (r#"{"deny": [1]}"#, "`deny` takes a list"),
        (r#"{"deny": null}"#, "null"),
        (r#"{"deny": ["a"], "deny": []}"#, "duplicate key"),
        (r#"{"within": "site.toml"}"#, "`within` takes"),
        (r#"{"within": [{"reed": []}]}"#, "did you mean `read`"),
    ] {
        assert_contains(serde_json::from_str::<Policy>(json).unwrap_err(), expected);
    }
    let error = expect_policy_error(Policy::new().env(OsStr::from_bytes(b"A=dummy\xff")).to_toml());
    assert!(error.message.contains("`env`") && !error.message.contains("dummy"), "{error}");
}
