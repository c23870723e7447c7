//! Closes the network, and opens it for the run's own processes, for allowed hosts and for reads.
//!
//! Any other TCP connection is handed to the [`proxy`], which reaches the true host only for a read.

mod certificates;
mod log;
mod notes;
mod owners;
mod policy;
mod proxy;
mod stand_ins;
mod upstream;

use std::{
    ffi::OsStr,
    fs, io,
    mem::offset_of,
    net::SocketAddr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use libc::{SYS_bind, SYS_connect, SYS_io_uring_setup, SYS_listen, SYS_sendmmsg, SYS_sendmsg, SYS_sendto};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};
use vramscope_protocol::files::{LINES_FOLDER, NAMES_FOLDER, TRUSTED_FOLDER, UNLIMITED_FOLDER};
use vramscope_protocol::network::{Attempt, Event};
use vramscope_report::Line;

use self::{
    log::Log,
    notes::Notes,
    owners::{Owner, Sockets},
    proxy::{Client, Proxy},
    stand_ins::Sinks,
    upstream::Route,
};
pub use self::{
    log::take_log,
    policy::{Host, Policy},
};
use crate::syscalls::{Address, Answer, Call, Trap};

/// Every call that gives a socket an address. The operations of `io_uring` pass no filter.
pub const TRAPS: [Trap; 7] = [
    Trap::Always(SYS_bind),
    Trap::Always(SYS_listen),
    Trap::Always(SYS_connect),
    Trap::If { number: SYS_sendto, argument: 5, bits: u32::MAX },
    Trap::Always(SYS_sendmsg),
    Trap::Always(SYS_sendmmsg),
    Trap::Absent(SYS_io_uring_setup),
];

pub struct Network {
    policy: Policy,
    notes: Notes,
    log: Arc<Log>,
    own: Sockets,
    sinks: Sinks,
    /// With none, reads are refused too.
    proxy: Option<Proxy>,
}

/// A call that would reach an address.
struct Caller<'a> {
    call: &'a Call,
    policy: Policy,
    line: Option<Line>,
}

impl Network {
    /// Has the `command` trust the proxy's certificates.
    pub fn new(folder: PathBuf, policy: Policy, command: &mut Command) -> io::Result<Self> {
        for notes in [LINES_FOLDER, NAMES_FOLDER, TRUSTED_FOLDER, UNLIMITED_FOLDER] {
            fs::create_dir(folder.join(notes))?;
        }
        let log = Arc::new(Log::create(&folder)?);
        let proxy = (!policy.offline).then(|| Proxy::start(&folder, log.clone(), command)).transpose()?;
        Ok(Self {
            policy,
            notes: Notes(folder),
            log,
            own: Sockets::default(),
            sinks: Sinks::default(),
            proxy,
        })
    }

    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub fn judge(&mut self, call: &Call) -> io::Result<Answer> {
        let [_, second, third, _, fifth, sixth] = call.arguments;
        let addresses = match call.number {
            SYS_bind | SYS_listen => return self.add_own(call).map(|()| Answer::Proceed),
            SYS_connect => vec![call.address(second, third)?],
            SYS_sendto => vec![call.address(fifth, sixth)?],
            SYS_sendmsg => recipients(call, second, 1)?,
            SYS_sendmmsg => recipients(call, second, third.min(libc::UIO_MAXIOV as u64))?,
            _ => Vec::new(),
        };
        let mut answer = Answer::Proceed;
        for address in addresses {
            answer = match address {
                Address::Kernel => continue,
                Address::Ip(address) => self.reach_ip(&self.caller(call)?, address)?,
                Address::Path(path) => self.reach_path(&self.caller(call)?, &path)?,
                Address::Abstract(name) => self.reach_name(&self.caller(call)?, &name)?,
                Address::Other(_) => return Err(Errno::PERM.into()),
            };
        }
        Ok(answer)
    }

    /// Logs what the run's last calls came to.
    pub fn finish(&mut self) {
        self.proxy.iter().for_each(Proxy::finish);
        // Nothing was let out, so a full disk loses only the word of it.
        let _ = self.drain_sinks();
    }

    fn add_own(&mut self, call: &Call) -> io::Result<()> {
        if call.number == SYS_bind {
            match call.address(call.arguments[1], call.arguments[2])? {
                // A raw socket can send once it is bound.
                Address::Other(_) => return Err(Errno::PERM.into()),
                Address::Path(path) => self.own.add_file(call, fs::read_link(call.proc("cwd"))?.join(path)),
                _ => {}
            }
        }
        self.own.add(call)
    }

    fn caller<'a>(&self, call: &'a Call) -> io::Result<Caller<'a>> {
        let mut policy = self.policy.clone();
        if !policy.allowed.is_empty() && self.notes.is_unlimited(call) {
            policy.allowed.clear();
        }
        Ok(Caller { call, policy, line: self.notes.take_line(call.socket_inode()?) })
    }

    fn reach_ip(&mut self, caller: &Caller, address: SocketAddr) -> io::Result<Answer> {
        let (call, protocol) = (caller.call, caller.call.socket_protocol()?);
        let (is_ipv6, is_connecting) = (protocol.ends_with("v6"), call.number == SYS_connect);
        let (is_tcp, is_udp) = (protocol.contains("TCP"), protocol.contains("UDP"));
        let owner = if is_tcp {
            self.own.owner_of_port(call, "tcp", address)?
        } else if is_udp {
            // It gets a port of its own by this call, to which the answer is sent.
            self.own.add(call)?;
            self.own.owner_of_port(call, "udp", address)?
        } else {
            Owner::Other
        };
        if owner == Owner::Run || (!caller.policy.offline && policy::is_name_server(address)) {
            return Ok(Answer::Proceed);
        }
        let names = self.notes.names(address.ip());
        let host = names.last().cloned().unwrap_or(address.ip().to_string());
        let is_allowed = caller.policy.allows_address(address, &names);
        if owner == Owner::Nobody && is_tcp {
            // A rank that is early tries again. But the kernel may forward a port on which nobody listens.
            return if is_allowed { Ok(Answer::Proceed) } else { Err(Errno::CONNREFUSED.into()) };
        } else if is_allowed {
            return self.log.add(&Event::Sent(host)).map(|()| Answer::Proceed);
        }
        let port = Some(address.port());
        match &self.proxy {
            Some(proxy) if is_tcp && is_connecting => {
                // With no route it fails at once, and the program tries the host's next address.
                owners::source_for(address)?;
                let (theirs, ours) = stand_ins::stream(is_ipv6)?;
                let (route, policy) = (Route::Tcp { address, name: host }, caller.policy.clone());
                proxy.take(
                    ours,
                    Client { route, policy, line: self.line(caller), note: self.notes.request_note(call) },
                )?;
                Ok(Answer::Replace(theirs))
            }
            _ if is_udp && is_connecting => {
                self.drain_sinks()?;
                let refusal = Event::refused(host, port, Attempt::Datagram, self.line(caller));
                self.sinks.connect(is_ipv6, address, refusal).map(Answer::Replace)
            }
            _ if is_tcp => self.refuse(caller, host, port, Attempt::Connection(address.port())),
            _ => self.refuse(caller, host, port, Attempt::Datagram),
        }
    }

    fn reach_path(&self, caller: &Caller, path: &Path) -> io::Result<Answer> {
        let path = fs::read_link(caller.call.proc("cwd"))?.join(path);
        if caller.policy.has_real_card {
            return Ok(Answer::Proceed);
        }
        match self.own.owner_of_path(caller.call, &path)? {
            Owner::Nobody => return Err(Errno::CONNREFUSED.into()),
            Owner::Other if !policy::is_name_service(&path) => {}
            _ => return Ok(Answer::Proceed),
        }
        let host = path.canonicalize().as_ref().unwrap_or(&path).display().to_string();
        if !caller.policy.allows_socket(&path) {
            return self.refuse(caller, host, None, Attempt::UnixSocket);
        }
        self.log.add(&Event::Sent(host))?;
        // The program could not connect through an overlay. If this fails, it tries all the same.
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let is_connected =
            caller.call.number == SYS_connect && socket.connect(&SockAddr::unix(&path)?).is_ok();
        Ok(if is_connected { Answer::Replace(socket.into()) } else { Answer::Proceed })
    }

    fn reach_name(&self, caller: &Caller, name: &[u8]) -> io::Result<Answer> {
        let name: Vec<_> = [0].iter().chain(name).map(|&byte| if byte == 0 { b'@' } else { byte }).collect();
        let host = String::from_utf8_lossy(&name).into_owned();
        match self.own.owner_of_name(caller.call, &name)? {
            Owner::Nobody => Err(Errno::CONNREFUSED.into()),
            Owner::Run => Ok(Answer::Proceed),
            Owner::Other if caller.policy.has_real_card => Ok(Answer::Proceed),
            Owner::Other if caller.policy.allows_socket(OsStr::from_bytes(&name).as_ref()) => {
                self.log.add(&Event::Sent(host)).map(|()| Answer::Proceed)
            }
            Owner::Other => self.refuse(caller, host, None, Attempt::UnixSocket),
        }
    }

    fn line(&self, caller: &Caller) -> Option<Line> {
        caller.line.clone().or_else(|| self.notes.starting_line(caller.call))
    }

    /// Fails as a firewall's rule would.
    fn refuse(
        &self,
        caller: &Caller,
        host: String,
        port: Option<u16>,
        attempt: Attempt,
    ) -> io::Result<Answer> {
        self.log.add(&Event::refused(host, port, attempt, self.line(caller)))?;
        Err(Errno::PERM.into())
    }

    fn drain_sinks(&mut self) -> io::Result<()> {
        self.sinks.drain().iter().try_for_each(|refusal| self.log.add(refusal))
    }
}

/// The addresses in an array of `mmsghdr`, each of which begins with a `msghdr`.
fn recipients(call: &Call, headers: u64, count: u64) -> io::Result<Vec<Address>> {
    let recipient = |index| {
        let at = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
        let header = call.read(at, offset_of!(libc::msghdr, msg_iov))?;
        let (name, rest) = header.split_first_chunk().ok_or(Errno::FAULT)?;
        let length = u32::from_ne_bytes(*rest.first_chunk().ok_or(Errno::FAULT)?);
        call.address(u64::from_ne_bytes(*name), length.into())
    };
    (0..count).map(recipient).collect()
}
