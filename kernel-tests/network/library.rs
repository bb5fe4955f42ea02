//! The relay in an engine's own process.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use pinfold::journal::{Event, Sink};
use pinfold::{Journal, Net, Policy, Stdio};

use super::fixture::{READ_TIMEOUT, run_in_test_network};
use super::mocks::{MockServer, listen};
use crate::support::get_probe_path;

#[test]
fn the_relay_serves_while_the_engine_is_not_waiting_and_ends_with_a_killed_jail() {
    run_in_test_network(|network| {
        let listener = listen("11.0.0.1:443");
        network.run_on_each_arm(|jail| {
            let sandbox = jail.arm.create_sandbox(
                network.scratch.policy().read(get_probe_path()).allow_host("api.test"),
            );
            let mut command = sandbox.command(get_probe_path());
            // The server stops reading, so the command blocks.
            let mut child =
                command.args(["network", "send-and-exit api.test:443 100000000"]).spawn().unwrap();
            let (mut server, _) = listener.accept().unwrap();
            server.read_exact(&mut [0]).unwrap();
            child.kill().unwrap();
            assert!(!child.wait().unwrap().success());
            // The stream closes gracefully only if the relay had forwarded all that the command
            // wrote.
            server.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
            let result = io::copy(&mut server, &mut io::sink()).map_err(|error| error.kind());
            assert!(matches!(result, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{result:?}");
        });
    });
}

#[test]
fn a_connection_that_cannot_be_recorded_carries_no_data() {
    struct FailingSink;
    impl Sink for FailingSink {
        fn record(&self, _: &str, events: &[Event]) -> io::Result<()> {
            match events.iter().any(|event| matches!(event, Event::NetConnect { .. })) {
                true => Err(io::ErrorKind::StorageFull.into()),
                false => Ok(()),
            }
        }
    }
    run_in_test_network(|network| {
        let byte_count = Arc::new(AtomicUsize::new(0));
        let counter = byte_count.clone();
        MockServer::start("11.0.0.1:443", move |mut stream| {
            counter.fetch_add(stream.read(&mut [0; 64])?, SeqCst);
            Ok(())
        });
        network.run_on_each_arm(|jail| {
            let sandbox = jail.arm.create_sandbox(
                network.scratch.policy().read(get_probe_path()).allow_host("api.test"),
            );
            let send_request = |sandbox: &pinfold::Sandbox| {
                let mut command = sandbox.command(get_probe_path());
                command
                    .args(["network", "request api.test:443"])
                    .stdout(Stdio::null())
                    .status()
                    .unwrap();
                byte_count.swap(0, SeqCst)
            };
            assert_eq!(send_request(&sandbox), 5);
            assert_eq!(send_request(&sandbox.journal(Journal::to(FailingSink))), 0);
        });
    });
}

#[test]
fn merging_adds_rules_and_each_rule_changes_the_digest() {
    let api = || Policy::new().allow_host("api.test");
    let get_mode = |policy: Policy| policy.freeze().unwrap().net();
    assert_eq!(get_mode(api().merge(Policy::new().net(Net::Off))), Net::Filtered);
    assert_eq!(get_mode(Policy::new().net(Net::Off).merge(api())), Net::Filtered);
    assert_eq!(get_mode(Policy::new().merge(api().net(Net::Off))), Net::Off);
    assert_eq!(get_mode(Policy::new().net(Net::On).within(api())), Net::Filtered);

    let compute_digest = |policy: Policy| policy.freeze().unwrap().digest().to_owned();
    assert_eq!(compute_digest(api()), compute_digest(Policy::new().allow_host("API.test.")));
    for changed in [
        api().allow_host("b.test"),
        api().deny_host("b.test"),
        api().publish("3000"),
        api().net(Net::Off),
    ] {
        assert_ne!(compute_digest(changed), compute_digest(api()));
    }
}
