//! The DNS messages of the stub resolver.

use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

use super::names::CACHE_DURATION;
use crate::policy::network::HostName;

pub(super) struct Query {
    id: u16,
    question: Question<'static>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Address(Ipv4Addr),
    /// The name exists, and has no record of the requested type.
    NoRecords,
    NameNotFound,
    Failure,
}

impl Query {
    /// Returns `None` for anything but a standard query with one question.
    pub(super) fn parse(message: &[u8]) -> Option<Query> {
        let packet = Packet::parse(message).ok()?;
        let is_query =
            !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        let [question] = &packet.questions[..] else { return None };
        is_query.then(|| Query { id: packet.id(), question: question.clone().into_owned() })
    }

    /// Returns `None` for a reverse lookup, and for labels that do not form a host name.
    pub(super) fn host_name(&self) -> Option<HostName> {
        let labels = self.question.qname.as_bytes().map(|label| {
            str::from_utf8(label).ok().filter(|label| label.is_ascii() && !label.contains('.'))
        });
        let name = HostName::parse(&labels.collect::<Option<Vec<_>>>()?.join(".")).ok()?;
        (self.question.qtype != QTYPE::TYPE(TYPE::PTR)).then_some(name)
    }

    pub(super) fn is_for_ipv4_address(&self) -> bool {
        self.question.qtype == QTYPE::TYPE(TYPE::A)
            && self.question.qclass == QCLASS::CLASS(CLASS::IN)
    }

    pub(super) fn build_response(&self, answer: Answer) -> Option<Vec<u8>> {
        let mut packet = Packet::new_reply(self.id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        packet.questions.push(self.question.clone());
        match answer {
            Answer::Address(address) => {
                let (name, ttl) = (self.question.qname.clone(), CACHE_DURATION.as_secs() as u32);
                packet.answers.push(ResourceRecord::new(
                    name,
                    CLASS::IN,
                    ttl,
                    RData::A(address.into()),
                ));
            }
            Answer::NoRecords => {}
            Answer::NameNotFound => *packet.rcode_mut() = RCODE::NameError,
            Answer::Failure => *packet.rcode_mut() = RCODE::ServerFailure,
        }
        // Compression keeps the response for the longest name within the 512 bytes of plain DNS.
        packet.build_bytes_vec_compressed().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &[u8] = b"\x12\x34\x01\x00\0\x01\0\0\0\0\0\0";

    fn parse_query(labels: &[u8]) -> Query {
        Query::parse(&[HEADER, labels, b"\0\0\x01\0\x01"].concat()).unwrap()
    }

    #[test]
    fn a_response_repeats_the_id_and_the_case_of_the_question() {
        let query = parse_query(b"\x03aPi\x04TEST");
        assert_eq!(query.host_name().unwrap().as_str(), "api.test");
        let expected = b"\x12\x34\x81\x80\0\x01\0\x01\0\0\0\0\x03aPi\x04TEST\0\0\x01\0\x01\
                         \xc0\x0c\0\x01\0\x01\0\0\0\x0a\0\x04\xc6\x12\0\x02";
        let response = query.build_response(Answer::Address([198, 18, 0, 2].into())).unwrap();
        assert_eq!(response, expected);
        assert!(Query::parse(&response).is_none());
    }

    #[test]
    fn a_label_cannot_contain_a_separator_or_a_control_character() {
        for labels in [&b"\x08api.test"[..], b"\x03a\0b\x04test", b"\x03\xef\xbd\x81\x04test", b""]
        {
            assert_eq!(parse_query(labels).host_name(), None, "{labels:?}");
        }
    }
}
