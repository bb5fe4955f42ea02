//! Hosts that lack a mechanism: another mechanism enforces the rules, or the run is refused.

use std::process::Command;

use super::fixture::{assert_refused, collect_lines, run_in_test_network};
use super::mocks::MockServer;
use crate::support::{
    CommandOutput, Scratch, build_unconfined_probe, cap_landlock_abi, get_landlock_abi,
    get_pinfold_path, report_skip, run_doctor, scale_for_vm,
};

#[test]
fn the_broker_alone_confines_tcp_below_landlock_abi_4() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:443", "api");
        let forbidden = MockServer::respond_with("11.0.0.2:443", "forbidden");
        let swap = format!("swap 11.0.0.2:443 {}", scale_for_vm(10_000));
        let operations = ["request api.test:443", &swap, "request 11.0.0.2:443"];
        network.run_on_each_mechanism(|jail| {
            if !jail.has_broker() {
                return report_skip("the broker cannot run on this kernel");
            }
            let build_probe = |flags| cap_landlock_abi(jail.build_probe(flags, &operations), 3);
            let results = collect_lines(&mut build_probe("--allow-host api.test"));
            assert_eq!(results[..2], ["api", "ok"]);
            assert_refused(&results[2..]);
            if !jail.arm.has_mounts() {
                let mut waiving = build_probe("--allow-host api.test --allow-missing sockets");
                assert!(CommandOutput::capture(&mut waiving).expect_refusal().contains("`egress`"));
            }
        });
        assert_eq!(forbidden.connection_count(), 0);
        assert_eq!(network.probe_unconfined(&operations[2..]), ["forbidden"]);
    });
}

#[test]
fn a_default_container_refuses_network_rules_and_doctor_reports_the_cause() {
    if get_landlock_abi() == 0 {
        return report_skip("this kernel has no Landlock");
    }
    let scratch = Scratch::new();
    let build_command = || -> Command {
        let mut command = build_unconfined_probe(&scratch);
        command.arg("container").arg(get_pinfold_path());
        command
    };
    let arguments = [
        "run",
        "--allow-host",
        "api.test",
        "--allow-missing",
        "egress,network",
        "--",
        "echo",
        "started",
    ];
    let message = CommandOutput::capture(build_command().args(arguments)).expect_refusal();
    assert!(message.contains("pidfd_getfd"), "{message}");

    let diagnosis = run_doctor(&mut build_command());
    let row = diagnosis["arms"][2]["guarantees"].as_array().unwrap().last().unwrap();
    assert!(
        row["guarantee"] == "egress"
            && row["missing"]["cause"].as_str().unwrap().contains("pidfd_getfd"),
        "{row}"
    );
    // Other policies still run there.
    assert_eq!(diagnosis["auto"], "landlock");
}
