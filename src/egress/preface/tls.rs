//! The server name in a TLS ClientHello.

use rustls::server::Acceptor;

use super::{CheckHost, Inspector, MALFORMED_CLIENT_HELLO, PrefaceError, check_server_name};

/// Whether `byte` can begin a TLS record. Some servers skip other records before the ClientHello,
/// so those count as TLS too, and are then rejected.
pub(super) fn is_record_type(byte: u8) -> bool {
    (20..=24).contains(&byte)
}

/// Reassembles a ClientHello from any number of records. rustls limits it to 64 KiB.
#[derive(Default)]
pub(in crate::egress) struct ClientHelloReader(Acceptor);

impl ClientHelloReader {
    /// Consumes some of `data`. Returns the next state once the ClientHello is complete.
    pub(super) fn read(
        &mut self,
        data: &mut &[u8],
        check_host: CheckHost,
    ) -> Result<Option<Inspector>, PrefaceError> {
        self.0.read_tls(data).ok().filter(|&count| count > 0).ok_or(MALFORMED_CLIENT_HELLO)?;
        let Some(accepted) = self.0.accept().map_err(|_| MALFORMED_CLIENT_HELLO)? else {
            return Ok(None);
        };
        if let Some(name) = accepted.client_hello().server_name() {
            check_server_name(name, check_host)?;
        }
        Ok(Some(Inspector::Finished))
    }
}
