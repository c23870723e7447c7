//! Stands for every host that is not allowed. It passes reads on, and answers anything else itself.

use std::{
    io, net,
    path::{Path, PathBuf},
    pin::Pin,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use http_body_util::{BodyExt, Either};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    ext::ReasonPhrase,
    header::{CONNECTION, EXPECT, HOST, HeaderValue, UPGRADE},
    http::uri::Authority as HostAndPort,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    runtime::{self, Runtime},
    sync::Mutex,
    time::timeout,
};
use tokio_rustls::LazyConfigAcceptor;
use vramscope_protocol::network::{Attempt, Event};
use vramscope_report::Line;

use super::{
    certificates::Authority,
    log::Log,
    notes::read_line,
    policy::{Policy, is_read, plain_name},
    upstream::{Route, Stream, Upstream},
};

/// How long a client may say nothing. In some protocols it waits for the server to speak first.
const SILENCE: Duration = Duration::from_secs(10);
/// A client that hangs up this soon, without a word, only wanted to know whether the port is open.
const PROBE: Duration = Duration::from_secs(1);
/// How long the connections of processes that have ended get to be read.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

type Reply = Response<Either<Incoming, String>>;

pub struct Proxy {
    runtime: Runtime,
    /// Each open connection holds it too.
    shared: Arc<Shared>,
}

struct Shared {
    authority: Authority,
    log: Arc<Log>,
}

#[derive(Clone)]
pub struct Client {
    pub route: Route,
    pub policy: Policy,
    /// The line that connected, and the note that has the line of a later request.
    pub line: Option<Line>,
    pub note: PathBuf,
}

impl Proxy {
    pub fn start(folder: &Path, log: Arc<Log>, command: &mut Command) -> io::Result<Self> {
        let shared = Shared { authority: Authority::install(folder, command)?, log };
        let runtime = runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self { runtime, shared: Arc::new(shared) })
    }

    pub fn take(&self, stream: net::TcpStream, client: Client) -> io::Result<()> {
        let _context = self.runtime.enter();
        stream.set_nonblocking(true).and(stream.set_nodelay(true))?;
        let stream = Box::new(TcpStream::from_std(stream)?);
        self.runtime.spawn(Connection { shared: self.shared.clone(), client }.serve(stream));
        Ok(())
    }

    pub fn finish(&self) {
        let started = Instant::now();
        while Arc::strong_count(&self.shared) > 1 && started.elapsed() < LAST_WORDS {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[derive(Clone)]
struct Connection {
    shared: Arc<Shared>,
    client: Client,
}

/// The requests on one connection.
struct Session {
    upstream: Option<io::Result<Upstream>>,
    requests: u64,
}

impl Connection {
    /// Any error ends the connection, which is how the program hears of it.
    fn serve(self, stream: Stream) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send>> {
        Box::pin(async move {
            let (mut stream, started) = (BufReader::new(stream), Instant::now());
            match timeout(SILENCE, stream.fill_buf()).await {
                Ok(Ok([HANDSHAKE, ..])) => self.serve_tls(Box::new(stream)).await,
                Ok(Ok([_, ..])) => self.serve_http(Box::new(stream), None).await,
                _ if started.elapsed() < PROBE => {
                    self.shared.log.add(&Event::Read(self.client.route.end().0))
                }
                _ => self.refuse_other_protocol(),
            }
        })
    }

    async fn serve_tls(mut self, stream: Stream) -> io::Result<()> {
        let Ok(Ok(start)) = timeout(SILENCE, LazyConfigAcceptor::new(Default::default(), stream)).await
        else {
            return self.refuse_other_protocol();
        };
        // A client that connects to an IP address sends no name.
        let name = start.client_hello().server_name().map_or(self.client.route.end().0, plain_name);
        self.client.route = Route::Tls { over: Box::new(self.client.route), name: name.clone() };
        self.shared.log.add(&Event::Read(name.clone()))?;

        let upstream = self.open().await;
        if upstream.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
            return self.refuse(self.client.route.end(), Attempt::Encrypted, None);
        }
        // If the host cannot be reached, the answer to the request says so.
        let is_trusted = upstream.as_ref().map_or(true, |upstream| upstream.is_trusted);
        match start.into_stream(self.shared.authority.stand_for(&name, is_trusted)?).await {
            Ok(stream) => self.serve_http(Box::new(stream), Some(upstream)).await,
            Err(_) => self.refuse(self.client.route.end(), Attempt::Encrypted, None),
        }
    }

    /// `upstream` is the connection whose certificate the client has accepted, if it uses TLS.
    async fn serve_http(self, stream: Stream, upstream: Option<io::Result<Upstream>>) -> io::Result<()> {
        let is_tls = upstream.is_some();
        let session = Mutex::new(Session { upstream, requests: 0 });
        let service = service_fn(|request| self.answer(request, &session));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(SILENCE);
        server.preserve_header_case(true).auto_date_header(false).half_close(true);
        let served = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
        // A client may shake hands, and then have no use for the connection.
        if session.into_inner().requests == 0 && (served.is_err() || !is_tls) {
            self.refuse_other_protocol()
        } else {
            Ok(())
        }
    }

    async fn answer(&self, mut request: Request<Incoming>, session: &Mutex<Session>) -> io::Result<Reply> {
        let mut session = session.lock().await;
        session.requests += 1;
        // A request to a proxy of the user's names the host in its first line.
        let (host, port) = match (request.uri().authority(), self.client.route.end()) {
            (Some(to), _) if request.method() == Method::CONNECT => {
                return Ok(self.tunnel(to.clone(), request));
            }
            (Some(to), _) => (plain_name(to.host()), to.port_u16().unwrap_or(80)),
            (None, (name, port)) => {
                let named =
                    request.headers().get(HOST).and_then(|to| HostAndPort::try_from(to.as_bytes()).ok());
                (named.map_or(name, |to| plain_name(to.host())), port)
            }
        };
        // An offer of HTTP/2 may be ignored.
        if request.headers().get(UPGRADE).is_some_and(|protocol| protocol == "h2c") {
            request.headers_mut().remove(UPGRADE);
        }
        if is_read(&request, &host) {
            self.shared.log.add(&Event::Read(host.clone()))?;
        } else if self.client.policy.allows_name(&host, port) {
            self.shared.log.add(&Event::Sent(host.clone()))?;
        } else {
            let line = (session.requests > 1).then(|| read_line(&self.client.note)).flatten();
            self.refuse((host.clone(), port), Attempt::Request(request.method().to_string()), line)?;
            discard(request).await;
            let reason = format!("Refused by vramscope: a dry run only reads, without --allow-host {host}");
            return Ok(own_reply(StatusCode::FORBIDDEN, reason));
        }
        let upstream = match session.upstream.take() {
            Some(upstream) => upstream,
            None => self.open().await,
        };
        match upstream {
            Ok(mut upstream) => {
                let response = upstream.send(request, &self.client.route, &self.shared.authority).await?;
                session.upstream = Some(Ok(upstream));
                Ok(response.map(Either::Left))
            }
            Err(error) => Ok(own_reply(StatusCode::BAD_GATEWAY, format!("Cannot reach {host}: {error}"))),
        }
    }

    async fn open(&self) -> io::Result<Upstream> {
        Upstream::open(&self.client.route, &self.shared.authority).await
    }

    /// Answers a `CONNECT` that was meant for a proxy of the user's, and serves what comes through it.
    fn tunnel(&self, to: HostAndPort, request: Request<Incoming>) -> Reply {
        let mut inner = self.clone();
        inner.client.route =
            Route::Tunnel { over: Box::new(inner.client.route), to, headers: request.headers().clone() };
        tokio::spawn(async move {
            let mut stream = TokioIo::new(hyper::upgrade::on(request).await.map_err(io::Error::other)?);
            let (host, port) = inner.client.route.end();
            if !inner.client.policy.allows_name(&host, port) {
                return inner.serve(Box::new(stream)).await;
            }
            inner.shared.log.add(&Event::Sent(host))?;
            let (mut far, _) = inner.client.route.open(&inner.shared.authority).await?;
            tokio::io::copy_bidirectional(&mut stream, &mut far).await.map(drop)
        });
        Response::new(Either::Right(String::new()))
    }

    fn refuse_other_protocol(&self) -> io::Result<()> {
        let (host, port) = self.client.route.end();
        // Its name is allowed, but the run has found another at the same address.
        let host = match self.client.route {
            Route::Tcp { address, .. } if self.client.policy.allows_name(&host, port) => {
                address.ip().to_string()
            }
            _ => host,
        };
        self.refuse((host, port), Attempt::Connection(port), None)
    }

    fn refuse(&self, (host, port): (String, u16), attempt: Attempt, line: Option<Line>) -> io::Result<()> {
        self.shared.log.add(&Event::refused(host, Some(port), attempt, line.or(self.client.line.clone())))
    }
}

/// Reads a request to its end. A client that is cut off as it sends misses the answer, and tries again.
async fn discard(request: Request<Incoming>) {
    if !request.headers().contains_key(EXPECT) {
        let mut body = request.into_body();
        let _ = timeout(SILENCE, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    }
}

/// Most clients put the reason of the status line in their errors, and the others the body.
fn own_reply(status: StatusCode, reason: String) -> Reply {
    let mut reply = Response::new(Either::Right(format!("{reason}\n")));
    *reply.status_mut() = status;
    // After a 502 there is no certificate that the client has accepted, so no request may follow.
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    if let Ok(phrase) = ReasonPhrase::try_from(reason) {
        reply.extensions_mut().insert(phrase);
    }
    reply
}
