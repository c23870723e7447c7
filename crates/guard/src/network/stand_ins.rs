//! The sockets that a program gets in place of its own. They are connected to this process.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::OwnedFd,
};

use socket2::{Domain, Socket, Type};
use vramscope_protocol::network::Event;

use super::owners::source_for;

/// The program's end of a new connection, and ours.
pub fn stream(is_ipv6: bool) -> io::Result<(OwnedFd, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (theirs, port) = connect(Type::STREAM, is_ipv6, listener.local_addr()?)?;
    loop {
        let (ours, peer) = listener.accept()?;
        // Any program on this machine could have connected meanwhile.
        if peer == (Ipv4Addr::LOCALHOST, port).into() {
            return Ok((theirs, ours));
        }
    }
}

/// Takes in what is sent on connected UDP sockets.
///
/// Their `connect` cannot be refused. Programs, and `getaddrinfo` itself, use it to learn which of the machine's
/// addresses leads to a host, and send nothing.
#[derive(Default)]
pub struct Sinks {
    /// One at each such address.
    sockets: HashMap<IpAddr, UdpSocket>,
    /// What it means if a datagram comes from a port.
    refusals: HashMap<u16, Event>,
}

impl Sinks {
    pub fn connect(&mut self, is_ipv6: bool, target: SocketAddr, refusal: Event) -> io::Result<OwnedFd> {
        let source = source_for(target)?;
        let sink = match self.sockets.entry(source) {
            Entry::Occupied(sink) => sink.into_mut(),
            Entry::Vacant(place) => place.insert(UdpSocket::bind((source, 0))?),
        };
        sink.set_nonblocking(true)?;
        let (theirs, port) = connect(Type::DGRAM, is_ipv6, sink.local_addr()?)?;
        self.refusals.insert(port, refusal);
        Ok(theirs)
    }

    /// The refusals of the sockets that have sent something since the last call.
    pub fn drain(&mut self) -> Vec<Event> {
        let senders =
            self.sockets.values().flat_map(|sink| std::iter::from_fn(|| sink.recv_from(&mut [0]).ok()));
        senders.filter_map(|(_, sender)| self.refusals.remove(&sender.port())).collect()
    }
}

/// A socket of the program's own family, and its port.
fn connect(kind: Type, is_ipv6: bool, address: SocketAddr) -> io::Result<(OwnedFd, u16)> {
    let address = match address {
        SocketAddr::V4(address) if is_ipv6 => (address.ip().to_ipv6_mapped(), address.port()).into(),
        address => address,
    };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if is_ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.connect(&address.into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
    Ok((socket.into(), port))
}
