//! What the guard logs of a run's use of the network, a line of JSON for each event.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use vramscope_report::Line;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It read from this host, or tried to.
    Read(String),
    /// It reached this host through `--allow-host`.
    Sent(String),
    Refused {
        host: String,
        /// The value of `--allow-host` that would let it through, and no more than it must.
        opening: String,
        attempt: Attempt,
        line: Option<Line>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Attempt {
    /// An HTTP request with this method.
    Request(String),
    /// A connection to this port that carried no HTTP.
    Connection(u16),
    /// TLS that failed between the guard and either end, so that the request could not be read.
    Encrypted,
    Datagram,
    UnixSocket,
}

impl Event {
    pub fn refused(host: String, port: Option<u16>, attempt: Attempt, line: Option<Line>) -> Self {
        // This machine's other ports belong to other servers.
        let opening = match (port, host.parse::<IpAddr>()) {
            (Some(port), Ok(ip)) if ip.is_loopback() => SocketAddr::new(ip, port).to_string(),
            (Some(port), _) if host == "localhost" => format!("{host}:{port}"),
            _ => host.clone(),
        };
        Self::Refused { host, opening, attempt, line }
    }
}
