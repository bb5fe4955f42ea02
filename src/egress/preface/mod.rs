//! Finds the server names that a client sends on ports 80 and 443.
//!
//! One address often serves many names, so the name inside the protocol is checked too. The
//! inspector never delays data, so no protocol stalls. It fails on the chunk that completes a
//! refused message, and a server does not act on an incomplete one.

mod http;
#[cfg(test)]
mod tests;
mod tls;

use self::http::HttpStream;
use self::tls::ClientHelloReader;
use crate::policy::network::{Host, RefusalReason};

/// Maximum size of an HTTP request head, or of one line of chunked framing.
const MAX_HEAD_BYTES: usize = 128 << 10;
pub(super) const MALFORMED_CLIENT_HELLO: PrefaceError =
    PrefaceError::Unreadable("the TLS ClientHello is malformed");

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PrefaceError {
    /// The client named a server that the rules refuse.
    Refused(Host, RefusalReason),
    /// The data is TLS or HTTP, but its server name cannot be determined.
    Unreadable(&'static str),
}

pub(super) type CheckHost<'a> = &'a dyn Fn(&Host) -> Result<(), RefusalReason>;

/// The state of one client-to-server stream.
#[derive(Default)]
pub(super) enum Inspector {
    /// The next byte selects the protocol.
    #[default]
    Undetected,
    Tls(Box<ClientHelloReader>),
    Http(HttpStream),
    /// Nothing further can be inspected: the stream is encrypted, or is another protocol.
    Finished,
}

impl Inspector {
    /// Inspects the next bytes from the client. They may be forwarded if this succeeds.
    pub(super) fn inspect(
        &mut self,
        mut data: &[u8],
        check_host: CheckHost,
    ) -> Result<(), PrefaceError> {
        while let Some(&first_byte) = data.first() {
            let next_state = match self {
                Inspector::Undetected if tls::is_record_type(first_byte) => {
                    Some(Inspector::Tls(Box::default()))
                }
                Inspector::Undetected => Some(Inspector::Http(HttpStream::default())),
                Inspector::Tls(reader) => reader.read(&mut data, check_host)?,
                Inspector::Http(stream) => stream.read(&mut data, check_host)?,
                Inspector::Finished => break,
            };
            if let Some(next_state) = next_state {
                *self = next_state;
            }
        }
        Ok(())
    }

    /// Checks that the end of the stream may be forwarded. Some servers accept it as the end of a
    /// request head.
    pub(super) fn inspect_end(&self) -> Result<(), PrefaceError> {
        match self {
            Inspector::Http(stream) if stream.has_partial_head() => {
                Err(PrefaceError::Unreadable("an HTTP request head is incomplete"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(self, Inspector::Finished)
    }
}

/// `name` has no port and no brackets.
fn check_server_name(name: &str, check_host: CheckHost) -> Result<(), PrefaceError> {
    // A server compares bytes, so a name that only IDNA would map to an allowed one is not that name.
    let host = Host::parse(name).ok().filter(|_| name.is_ascii());
    let host = host.ok_or(PrefaceError::Unreadable("the server name is malformed"))?;
    check_host(&host).map_err(|reason| PrefaceError::Refused(host, reason))
}
