//! One `publish` value.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::host::parse_port;

/// A port of the jail that is forwarded from a port of the host's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PublishedPort {
    pub host_port: u16,
    pub jail_port: u16,
}

impl PublishedPort {
    pub(crate) fn parse(text: &str) -> Result<PublishedPort, String> {
        let (host_port, jail_port) = text.split_once(':').unwrap_or((text, text));
        let parse = |port| {
            parse_port(port)
                .map_err(|error| format!("expected PORT or HOST_PORT:JAIL_PORT; {error}"))
        };
        Ok(PublishedPort { host_port: parse(host_port)?, jail_port: parse(jail_port)? })
    }
}

impl fmt::Display for PublishedPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host_port == self.jail_port {
            true => write!(f, "{}", self.host_port),
            false => write!(f, "{}:{}", self.host_port, self.jail_port),
        }
    }
}
