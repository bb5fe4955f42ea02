//! Each size limit, tested at the limit and just above it.

use pinfold::{Access, Journal, Policy, Rule};

use crate::support::{
    Scratch, append_test_event, assert_contains, assert_denied, assert_not_granted, create_guard,
    expect_denial_rule, expect_policy_error, is_in_vm, read_journal,
};

#[test]
fn a_hundred_thousand_rules_are_enforced_and_one_more_is_refused() {
    let scratch = Scratch::new();
    let outer = Policy::new().read(".").deny("0/key");
    let at_limit = (0..99_998)
        .fold(scratch.policy(), |policy, index| policy.read(index.to_string()))
        .within(outer);
    assert_contains(
        expect_policy_error(at_limit.clone().deny("x").freeze()),
        "100001 grants and denies, past the limit of 100000",
    );
    let grants = at_limit.freeze().unwrap();
    // In an emulated VM, the re-gate of this many grants takes almost a minute.
    if !is_in_vm() {
        let guard = pinfold::Guard::new(&grants).unwrap();
        guard.check(Access::Read, "0").unwrap();
        guard.check(Access::Read, "99997").unwrap();
        assert_not_granted(guard.check(Access::Read, "99998"));
        assert_denied(guard.check(Access::Read, "0/key"));
    }
}

#[test]
fn a_policy_file_of_16_mib_is_read_to_its_end_and_one_byte_more_is_refused() {
    let scratch = Scratch::new();
    let last_line = "\nnet = 'on'";
    let at_limit = "#".repeat((16 << 20) - last_line.len()) + last_line;
    let load_policy =
        |text: &str| Policy::from_file(scratch.write_file("policy", text).path("policy"));
    assert_eq!(load_policy(&at_limit).unwrap().freeze().unwrap().net(), pinfold::Net::On);
    let over_limit = at_limit + "\n";
    for result in
        [load_policy(&over_limit), Policy::from_toml(&over_limit), Policy::from_file("/dev/zero")]
    {
        assert_contains(expect_policy_error(result), "limit of 16 MiB");
    }
}

#[test]
fn the_last_of_64_layers_is_enforced_and_one_more_is_refused() {
    let scratch = Scratch::new();
    let create_layer = || scratch.policy().system(false).write(".");
    let at_limit = (1..63)
        .fold(create_layer(), |stack, _| stack.within(create_layer()))
        .within(scratch.policy().read("."));
    assert_contains(
        expect_policy_error(at_limit.clone().within(create_layer()).freeze()),
        "65 layers, past the limit of 64",
    );
    let guard = create_guard(at_limit);
    guard.read_dir(".").unwrap();
    assert_eq!(expect_denial_rule(guard.create("f")), Rule::NotGranted { layer: 63 });
}

#[test]
fn errors_name_the_limits_on_paths_and_patterns() {
    let scratch = Scratch::new();
    let cases = [
        ("a/".repeat(2047) + "a", "a/".repeat(2047) + "a", "a", "4095 bytes"),
        ("*/".repeat(62) + "*", "a/".repeat(63), "/*", "63 components"),
        ("{".repeat(127) + "*" + &"}".repeat(127), "a".into(), "*", "255 bytes"),
    ];
    for (longest, covered, suffix, limit) in cases {
        assert_denied(
            create_guard(scratch.policy().write(".").deny(&longest)).check(Access::Read, covered),
        );
        let refusal =
            expect_policy_error(scratch.policy().deny(longest + suffix).freeze()).to_string();
        assert_contains(&refusal, limit);
        assert!(refusal.len() < 400);
    }
}

#[test]
fn deep_nesting_in_a_policy_file_is_an_error_and_not_a_stack_overflow() {
    for text in [format!("read = {}", "[".repeat(20_000)), format!("{}b = 1", "a.".repeat(20_000))]
    {
        assert_eq!(expect_policy_error(Policy::from_toml(&text)).line, Some(1));
    }
}

#[test]
fn an_event_too_long_to_verify_is_not_written() {
    let scratch = Scratch::new();
    let journal = Journal::open(scratch.path("journal")).unwrap();
    append_test_event(&journal, &"x".repeat(100_000)).unwrap();
    // In an emulated VM, encoding a line of this length is too slow.
    if !is_in_vm() {
        assert_contains(
            append_test_event(&journal, &"x".repeat(64 << 20)).unwrap_err(),
            "limit of 64 MiB",
        );
    }
    append_test_event(&journal, "short").unwrap();
    assert_eq!(read_journal(scratch.path("journal")).len(), 2);
}
