//! The relay loses and reorders no byte, and forwards half-closes and resets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use super::fixture::{READ_TIMEOUT, run_in_test_network};
use super::mocks::{MockServer, listen};
use crate::support::{is_in_vm, scale_for_vm};

const API: &str = "--allow-host api.test";

/// Passes `test` the two ends of a connection from a jail to a server, once in each order.
fn for_each_direction(test: impl Fn(TcpStream, TcpStream)) {
    run_in_test_network(|network| {
        let listener = listen("11.0.0.1:443");
        network.run_on_each_mechanism(|jail| {
            for is_client_first in [true, false] {
                let probe = jail.start_probe(API, &["pass api.test:443"]);
                let (client, (server, _)) = (probe.receive_stream(), listener.accept().unwrap());
                server.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
                if is_client_first {
                    test(client, server)
                } else {
                    test(server, client)
                }
                probe.finish();
            }
        });
    });
}

/// Binary data in which every position is distinguishable.
fn generate_data(size: usize) -> Vec<u8> {
    (0..size as u32 / 4).flat_map(u32::to_be_bytes).collect()
}

fn read_to_end(mut stream: &TcpStream) -> (Vec<u8>, Option<ErrorKind>) {
    let mut data = Vec::new();
    let error = stream.read_to_end(&mut data).err();
    (data, error.map(|error| error.kind()))
}

fn send_and_shut_down(mut stream: &TcpStream, data: &[u8]) {
    stream.write_all(data).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
}

#[test]
fn either_end_can_send_first_and_half_close_first() {
    for_each_direction(|first, second| {
        send_and_shut_down(&first, b"greeting");
        assert_eq!(read_to_end(&second), (b"greeting".into(), None));
        send_and_shut_down(&second, b"reply");
        assert_eq!(read_to_end(&first), (b"reply".into(), None));
    });
}

#[test]
fn a_reset_arrives_as_a_reset_after_the_data_before_it() {
    for_each_direction(|mut sender, receiver| {
        let data = generate_data(16 << 10);
        sender.write_all(&data).unwrap();
        rustix::net::sockopt::set_socket_linger(&sender, Some(Duration::ZERO)).unwrap();
        drop(sender);
        assert!(read_to_end(&receiver) == (data, Some(ErrorKind::ConnectionReset)));
    });
}

#[test]
fn a_slow_reader_receives_everything_from_a_sender_that_has_closed() {
    let data = generate_data(scale_for_vm(32 << 20));
    for_each_direction(|mut sender, mut receiver| {
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| sender.write_all(&data).map(|()| drop(sender)).unwrap());
            while (&mut receiver).take(1 << 20).read_to_end(&mut received).unwrap() > 0 {
                thread::sleep(Duration::from_millis(5));
            }
        });
        assert!(received == data);
    });
}

#[test]
fn both_directions_carry_bulk_data_at_once() {
    let data = generate_data(scale_for_vm(32 << 20));
    for_each_direction(|first, second| {
        thread::scope(|scope| {
            for stream in [&first, &second] {
                scope.spawn(|| send_and_shut_down(stream, &data));
                scope.spawn(|| {
                    assert!(matches!(read_to_end(stream), (received, None) if received == data))
                });
            }
        });
    });
}

#[test]
fn data_that_a_command_sent_before_it_exited_is_delivered() {
    run_in_test_network(|network| {
        let listener = listen("11.0.0.1:443");
        network.run_on_each_mechanism(|jail| {
            for size in [1, scale_for_vm(16 << 20)] {
                let operation = format!("send-and-exit api.test:443 {size}");
                thread::scope(|scope| {
                    scope.spawn(|| assert_eq!(jail.probe(API, &[&operation]), ["ok"]));
                    let (data, error) = read_to_end(&listener.accept().unwrap().0);
                    assert_eq!((data.len(), error), (size, None));
                });
                assert_eq!(jail.read_events("net.close"), [format!("api.test 443 {size} 0")]);
            }
        });
    });
}

#[test]
fn a_thousand_concurrent_connections_each_carry_their_own_data() {
    run_in_test_network(|network| {
        MockServer::start("11.0.0.1:443", |stream| io::copy(&mut &stream, &mut &stream).map(drop));
        let count = if is_in_vm() { 100 } else { 1000 };
        network.run_on_each_mechanism(|jail| {
            let probe = jail.start_probe(API, &[&format!("pass api.test:443 {count}")]);
            let clients: Vec<_> = (0..count).map(|_| probe.receive_stream()).collect();
            let build_message = |index: usize| index.to_be_bytes().repeat(500);
            clients
                .iter()
                .enumerate()
                .for_each(|(index, client)| send_and_shut_down(client, &build_message(index)));
            for (index, client) in clients.iter().enumerate() {
                assert!(read_to_end(client) == (build_message(index), None), "connection {index}");
            }
            probe.finish();
            assert_eq!(jail.read_events("net.close"), vec!["api.test 443 4000 4000"; count]);
        });
    });
}
