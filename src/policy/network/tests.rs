use super::host::split_host_port;
use super::layers::{LayerSettings, combine_layers};
use super::*;
use crate::policy::Net;

/// Parses space-separated settings: `on`, `off`, `unrestricted`, `!DENIED`, `+PUBLISHED` or `ALLOWED`.
fn parse_layer(text: &str) -> LayerSettings {
    let mut layer = LayerSettings::default();
    for word in text.split_whitespace() {
        match (word, word.split_at(1)) {
            ("on" | "off", _) => layer.net = Some(word.parse().unwrap()),
            ("unrestricted", _) => layer.is_unrestricted = true,
            (_, ("!", rule)) => layer.denied.push(HostRule::parse(rule).unwrap()),
            (_, ("+", port)) => layer.published.push(PublishedPort::parse(port).unwrap()),
            _ => layer.allowed.push(HostRule::parse(word).unwrap()),
        }
    }
    layer
}

fn combine(layers: &[&str]) -> Result<(Net, NetworkRules), String> {
    combine_layers(layers.iter().copied().map(parse_layer).collect())
}

pub(crate) fn build_rules(layers: &[&str]) -> NetworkRules {
    combine(layers).unwrap().1
}

#[track_caller]
fn assert_verdicts(rules: &NetworkRules, allowed: &str, refused: &str) {
    for (destinations, expected) in [(allowed, true), (refused, false)] {
        for destination in destinations.split_whitespace() {
            let (host, port) = split_host_port(destination).unwrap();
            let verdict = rules.check_host(&Host::parse(host).unwrap(), port.unwrap());
            assert_eq!(verdict.is_ok(), expected, "{destination}: {verdict:?}");
        }
    }
}

#[test]
fn a_name_matches_exactly_and_on_the_default_ports() {
    assert_verdicts(
        &build_rules(&["a.test git.test:22"]),
        "a.test:80 A.TEST.:443 git.test:22",
        "a.test:22 git.test:443 sub.a.test:443 aa.test:443 a.test.b.test:443",
    );
}

#[test]
fn a_wildcard_matches_subdomains_at_any_depth_and_not_the_apex() {
    let rules = build_rules(&["*.a.test:8443"]);
    assert_verdicts(
        &rules,
        "x.a.test:8443 x.y.a.test:8443",
        "a.test:8443 xa.test:8443 x.a.test:443",
    );
}

#[test]
fn a_bare_wildcard_matches_no_address_and_not_localhost() {
    let refused = "a.test:22 11.0.0.1:443 localhost:80 app.localhost:80";
    assert_verdicts(&build_rules(&["*"]), "a.test:443", refused);
}

#[test]
fn an_address_rule_matches_mapped_forms_and_no_name() {
    assert_verdicts(
        &build_rules(&["192.0.2.0/24:443 [2001:db8::1]:443 localhost:5432"]),
        "192.0.2.255:443 [::ffff:192.0.2.1]:443 [2001:db8::1]:443 127.0.0.1:5432 [::1]:5432",
        "192.0.3.0:443 192.0.2.1:80 [2001:db8::2]:443 a.test:443 127.0.0.2:5432 127.0.0.1:443",
    );
    assert_verdicts(&build_rules(&["[::/0]:1"]), "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1");
}

#[test]
fn a_deny_overrides_every_allow_on_every_port_unless_it_names_one() {
    assert_verdicts(
        &build_rules(&["*:22 * ads.test !ads.test !b.test:80", "unrestricted !*.c.test"]),
        "a.test:443 b.test:443 c.test:443",
        "ads.test:443 ads.test:22 b.test:80 x.c.test:443",
    );
}

#[test]
fn a_special_address_needs_a_rule_in_every_layer_and_a_denied_one_never_passes() {
    let rules = build_rules(&["* 10.0.0.0/8 !11.0.0.0/24", "* 10.1.0.0/16:443"]);
    let is_allowed = |text: &str, port| {
        let address = text.parse().unwrap();
        rules.check_resolved_address(address, AddressClass::new(address, &[]), port).is_ok()
    };
    assert!(is_allowed("11.0.1.1", 443) && is_allowed("10.1.0.1", 443));
    assert!(!is_allowed("10.1.0.1", 80) && !is_allowed("10.2.0.1", 443));
    assert!(!is_allowed("11.0.0.1", 443) && !is_allowed("64:ff9b::11.0.0.1", 443));
    assert_eq!(rules.list_ranges(), BTreeSet::from(["10.1.0.0/16".parse().unwrap()]));
}

#[test]
fn a_lookup_is_allowed_only_if_some_port_is() {
    let rules = build_rules(&["a.test:22 b.test c.test:22 !c.test:22", "*:22"]);
    let check =
        |name| rules.check_lookup(&HostName::parse(name).unwrap()).map_err(|e| e.to_string());
    assert_eq!(check("a.test"), Ok(()));
    assert_eq!(check("b.test").unwrap_err(), "no allow-host of enclosing layer 1 covers it");
    assert_eq!(check("c.test").unwrap_err(), "deny-host c.test:22");
    assert_eq!(check("d.test").unwrap_err(), "no allow-host covers it");
}

#[test]
fn the_narrowest_layer_sets_the_mode() {
    for (layers, expected) in [
        (&[""][..], Net::Off),
        (&["unrestricted"], Net::Off),
        (&["on", "unrestricted"], Net::On),
        (&["on", ""], Net::Off),
        (&["a.test", ""], Net::Off),
        (&["off a.test"], Net::Off),
        (&["!a.test"], Net::Filtered),
        (&["+3000"], Net::Filtered),
        (&["on", "a.test"], Net::Filtered),
        (&["a.test", "on", "unrestricted"], Net::Filtered),
    ] {
        assert_eq!(combine(layers).unwrap().0, expected, "{layers:?}");
    }
    assert_verdicts(&build_rules(&["a.test", ""]), "", "a.test:443");
    assert_verdicts(&build_rules(&["on", "a.test"]), "a.test:443", "b.test:443");
    assert_verdicts(&build_rules(&["a.test", "+3000"]), "", "a.test:443");
}

#[test]
fn a_port_is_published_only_if_every_filtering_layer_publishes_it() {
    let rules = build_rules(&["+3000 +8080:8000 +9000", "on", "+3000 +8081:8000"]);
    assert_eq!(rules.published, [PublishedPort { host_port: 3000, jail_port: 3000 }]);
}

#[test]
fn contradictory_settings_are_errors() {
    let many_ports: String = (1..=257).map(|port| format!("a.test:{port} ")).collect();
    for (layers, expected) in [
        (&["on a.test"][..], "the same layer"),
        (&["on !a.test", ""], "the same layer"),
        (&["on +3000"], "the same layer"),
        (&["on", "unrestricted !a.test"], "cannot narrow"),
        (&["+3000:4000 +3000:5000"], "same host port"),
        (&["+3000:5432 localhost:5432"], "forwards to the host"),
        (&[&*many_ports], "the limit is 256"),
    ] {
        let error = combine(layers).unwrap_err();
        assert!(error.contains(expected), "{layers:?}: {error}");
    }
}
