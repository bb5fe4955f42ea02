//! Policy layers: each additional layer can only reduce access.

use pinfold::{Access, Net, Policy, Rule};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{
    Scratch, assert_denied, check_property, create_guard, expect_denial_rule, scale_for_vm,
};

#[test]
fn a_refusal_names_the_layer_that_lacks_the_grant() {
    let scratch = Scratch::new();
    scratch.write_file("ws/a/b/f", "");
    let outer = Policy::new().write("a").within(Policy::new().read("a/b"));
    let guard = create_guard(scratch.policy().write(".").within(outer));
    guard.open("a/b/f").unwrap();
    assert_eq!(expect_denial_rule(guard.open("../outside/secret")), Rule::NotGranted { layer: 0 });
    assert_eq!(expect_denial_rule(guard.read_dir(".")), Rule::NotGranted { layer: 1 });
    assert_eq!(expect_denial_rule(guard.create("a/b/f")), Rule::NotGranted { layer: 2 });
}

#[test]
fn exec_and_write_grants_of_an_outer_layer_imply_read() {
    let scratch = Scratch::new();
    scratch.write_file("ws/tool", "").write_file("ws/out", "").write_file("ws/other", "");
    let guard =
        create_guard(scratch.policy().read(".").within(Policy::new().exec("tool").write("out")));
    guard.open("tool").unwrap();
    guard.open("out").unwrap();
    expect_denial_rule(guard.open("other"));
    expect_denial_rule(guard.check(Access::Exec, "out"));
}

#[test]
fn an_unrestricted_layer_applies_only_its_denies() {
    let scratch = Scratch::new();
    let (unrestricted, restricted) =
        (Policy::unrestricted().deny("key"), scratch.policy().write("."));
    for guard in [unrestricted.clone().within(restricted.clone()), restricted.within(unrestricted)]
        .map(create_guard)
    {
        guard.create("f").unwrap();
        assert_denied(guard.create("key"));
        expect_denial_rule(guard.open("../outside/secret"));
    }
}

#[test]
fn the_network_is_on_only_if_every_restricting_layer_enables_it() {
    let create_net_policy = || Policy::new().net(Net::On);
    let get_net = |policy: Policy| policy.freeze().unwrap().net();
    assert_eq!(
        get_net(create_net_policy().within(create_net_policy()).within(Policy::unrestricted())),
        Net::On
    );
    assert_eq!(get_net(create_net_policy().within(Policy::new())), Net::Off);
    assert_eq!(get_net(Policy::new().within(create_net_policy())), Net::Off);
    assert_eq!(get_net(create_net_policy().within(Policy::unrestricted().net(Net::Off))), Net::Off);
}

const PATHS: [&str; 9] = [".", "a", "a/x", "a/b", "a/b/x", "c", "c/x", "a/new", "../outside"];
const PATTERNS: [&str; 4] = ["*", "*/x", "**/x", "a/*"];

fn layer_strategy() -> impl Strategy<Value = String> {
    let keys = select(&["read", "read", "write", "write", "exec", "deny", "deny-write"][..]);
    let entry = (keys, select([&PATHS[..], &PATTERNS].concat()));
    let lines = prop::collection::vec(entry, 1..5);
    lines.prop_map(|lines| {
        lines.iter().map(|(key, path)| format!("{key} = '${{cwd}}/{path}'\n")).collect()
    })
}

#[test]
fn a_layer_stack_allows_the_intersection_of_its_layers() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/a/x", "")
        .write_file("ws/a/b/x", "")
        .write_file("ws/c/x", "")
        .create_symlink("ws/link", "a/b");
    let parse_layer = |text: &String| {
        let lines = text.lines().map(|line| Policy::from_toml(line).unwrap());
        lines.fold(scratch.policy().system(false), Policy::merge)
    };
    let granted_count = std::cell::Cell::new(0);
    check_property(scale_for_vm(500), prop::collection::vec(layer_strategy(), 2..4), |texts| {
        let layer_guards: Vec<_> = texts.iter().map(parse_layer).map(create_guard).collect();
        let stack = texts.iter().map(parse_layer).reduce(Policy::within).unwrap();
        let stack_guard = create_guard(stack.clone());
        let allowances = stack.freeze().unwrap().admit().unwrap().allowances();
        for path in PATHS.into_iter().chain(["link/x"]) {
            for access in [Access::Read, Access::Write, Access::Exec] {
                let all_allow = layer_guards.iter().all(|guard| guard.check(access, path).is_ok());
                assert_eq!(stack_guard.check(access, path).is_ok(), all_allow, "{access} {path}");
                granted_count.set(granted_count.get() + usize::from(all_allow));
            }
        }
        // Allowances do not include denies, so the only acceptable error is a deny.
        for allowance in allowances.iter().flatten() {
            for access in [allowance.access()]
                .into_iter()
                .chain(allowance.is_executable().then_some(Access::Exec))
            {
                for refusal in layer_guards
                    .iter()
                    .filter_map(|guard| guard.check(access, allowance.path()).err())
                {
                    assert_denied(Err::<(), _>(refusal));
                }
            }
        }
    });
    assert!(granted_count.get() > 0);
}
