//! Mock TCP and DNS servers. Their threads end with the test's process.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

pub fn listen(address: &str) -> TcpListener {
    let listener = TcpListener::bind(address).unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    listener
}

pub struct MockServer {
    connection_count: Arc<AtomicUsize>,
}

impl MockServer {
    /// Runs `handle` on a new thread for each connection.
    pub fn start(
        address: &str,
        handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> MockServer {
        let (listener, handle) = (listen(address), Arc::new(handle));
        let connection_count = Arc::new(AtomicUsize::new(0));
        let counter = connection_count.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                counter.fetch_add(1, SeqCst);
                let handle = handle.clone();
                thread::spawn(move || handle(stream));
            }
        });
        MockServer { connection_count }
    }

    /// Reads each request to its end, and then sends `response`.
    pub fn respond_with(address: &str, response: &'static str) -> MockServer {
        MockServer::start(address, move |mut stream| {
            io::copy(&mut stream, &mut io::sink())?;
            stream.write_all(response.as_bytes())
        })
    }

    pub fn connection_count(&self) -> usize {
        self.connection_count.load(SeqCst)
    }
}

/// The resolver of the test's namespace.
#[derive(Clone, Default)]
pub struct MockResolver(Arc<Mutex<Zone>>);

#[derive(Default)]
struct Zone {
    records: BTreeMap<String, VecDeque<IpAddr>>,
    queried_names: Vec<String>,
}

impl MockResolver {
    pub fn serve_on(&self, address: &str) {
        let (socket, zone) = (UdpSocket::bind(address).unwrap(), self.0.clone());
        thread::spawn(move || {
            let mut message = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut message) {
                let response =
                    zone.lock().unwrap().answer(Packet::parse(&message[..length]).unwrap());
                socket.send_to(&response, client).unwrap();
            }
        });
    }

    /// `name` resolves to each of `addresses` in turn, and then stays at the last.
    pub fn set_addresses(&self, name: &str, addresses: &[&str]) {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        self.0.lock().unwrap().records.insert(name.into(), addresses);
    }

    /// Whether any query has contained `text`.
    pub fn has_seen(&self, text: &str) -> bool {
        self.0.lock().unwrap().queried_names.iter().any(|name| name.contains(text))
    }
}

impl Zone {
    fn answer(&mut self, query: Packet) -> Vec<u8> {
        let question = query.questions[0].clone();
        let mut response = Packet::new_reply(query.id());
        response.set_flags(PacketFlag::RECURSION_AVAILABLE);
        self.queried_names.push(question.qname.to_string());
        if let Some(addresses) = self.records.get_mut(&question.qname.to_string()) {
            let data = match (addresses[0], question.qtype) {
                (IpAddr::V4(address), QTYPE::TYPE(TYPE::A)) => Some(RData::A(address.into())),
                (IpAddr::V6(address), QTYPE::TYPE(TYPE::AAAA)) => Some(RData::AAAA(address.into())),
                _ => None,
            };
            if data.is_some() && addresses.len() > 1 {
                addresses.pop_front();
            }
            response.answers.extend(
                data.map(|data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 0, data)),
            );
        } else {
            *response.rcode_mut() = RCODE::NameError;
        }
        response.questions.push(question);
        response.build_bytes_vec().unwrap()
    }
}
