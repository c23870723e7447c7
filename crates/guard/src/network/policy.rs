//! What a run may send, and to whom.

use std::{
    env, fs,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    path::{self, Path, PathBuf},
    str::FromStr,
};

use hyper::{Method, Request, Uri, body::Body, header::UPGRADE, http::uri::Authority};
use serde::{Deserialize, Serialize};

/// Where the C library asks about hosts, users and groups.
const NAME_SERVICES: [&str; 7] = [
    "/run/nscd",
    "/run/nslcd",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
    "/run/avahi-daemon",
    "/run/samba/winbindd",
    "/var/lib/sss/pipes/nss",
];
/// With one of these, a server takes a GET for another method.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// Whether even reads are refused.
    pub offline: bool,
    /// The hosts that may be sent anything.
    pub allowed: Vec<Host>,
    /// Whether Unix sockets stay open, as the driver of a real card needs.
    pub has_real_card: bool,
}

/// A value of `--allow-host`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Host {
    Any,
    /// A name or an IP address, and its one port if not all.
    Ip(String, Option<u16>),
    /// A Unix socket's path, or `@` and its abstract name.
    Socket(PathBuf),
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let advice = "give a host such as db.example.com or 10.0.0.5:5432, a Unix socket's path, or '*'";
        if text == "*" {
            return Ok(Self::Any);
        } else if text.starts_with('@') {
            return Ok(Self::Socket(text.into()));
        } else if text.starts_with(['/', '.']) {
            return path::absolute(text).map(Self::Socket).map_err(|_| advice);
        } else if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Ip(ip.to_string(), None));
        }
        let authority: Authority = text.parse().map_err(|_| advice)?;
        let (host, port) = (authority.host(), authority.port_u16());
        let is_whole = host == text || (port.is_some() && !text.contains('@'));
        (is_whole && !host.is_empty() && !host.contains(['*', ',']))
            .then(|| Self::Ip(plain_name(host), port))
            .ok_or(advice)
    }
}

/// A host's name in the one form in which names are compared.
pub fn plain_name(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_lowercase()
}

impl Policy {
    pub fn allows_all(&self) -> bool {
        self.allowed.contains(&Host::Any)
    }

    fn names_for(&self, port: u16) -> impl Iterator<Item = &str> {
        self.allowed.iter().filter_map(move |host| match host {
            Host::Ip(name, only) if only.is_none_or(|only| only == port) => Some(name.as_str()),
            _ => None,
        })
    }

    pub(super) fn allows_name(&self, name: &str, port: u16) -> bool {
        self.allows_all() || self.names_for(port).any(|allowed| allowed == name)
    }

    /// `names` are those that the run has looked up and found at this address. Many hosts can share one, as the
    /// buckets of a store do, so each of them must be allowed.
    pub(super) fn allows_address(&self, address: SocketAddr, names: &[String]) -> bool {
        let (ip, port) = (address.ip(), address.port());
        // To open the machine of the user's proxy is not to open all that is behind it.
        let is_this_port = |host: &Host| matches!(host, Host::Any | Host::Ip(_, Some(_)));
        if !self.allowed.iter().all(is_this_port) && is_users_proxy(address, names) {
            let allowed = self.allowed.iter().filter(|host| is_this_port(host)).cloned().collect();
            return Self { allowed, ..*self }.allows_address(address, names);
        }
        let names: Vec<_> = names.iter().filter(|name| name.parse::<IpAddr>().is_err()).collect();
        let is_here =
            |name: &str| (name, port).to_socket_addrs().is_ok_and(|mut all| all.any(|it| it == address));
        if self.allows_name(&ip.to_string(), port) {
            true
        } else if names.is_empty() || ip.is_loopback() {
            self.names_for(port).any(is_here)
        } else {
            names.iter().all(|name| self.allows_name(name, port))
        }
    }

    pub(super) fn allows_socket(&self, socket: &Path) -> bool {
        let is_same = |host: &Host| matches!(host, Host::Socket(allowed) if real(allowed) == real(socket));
        self.allows_all() || self.allowed.iter().any(is_same)
    }
}

fn is_users_proxy(address: SocketAddr, names: &[String]) -> bool {
    let variables = ["http_proxy", "https_proxy", "all_proxy"].into_iter();
    let values = variables.flat_map(|name| [env::var(name), env::var(name.to_uppercase())]).flatten();
    values.filter_map(|url| url.parse::<Uri>().ok()).any(|url| {
        let host = plain_name(url.host().unwrap_or_default());
        let is_there = host == address.ip().to_string() || names.contains(&host);
        is_there && url.port_u16().is_none_or(|port| port == address.port())
    })
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or(path.into())
}

pub fn is_name_service(socket: &Path) -> bool {
    NAME_SERVICES.iter().any(|service| real(socket).starts_with(service))
}

pub fn is_name_server(address: SocketAddr) -> bool {
    let is_listed = |line: &str| {
        let server = line.strip_prefix("nameserver").and_then(|rest| rest.trim().split(['%', ' ']).next());
        server.and_then(|server| server.parse().ok()) == Some(address.ip())
    };
    let listed = || fs::read_to_string("/etc/resolv.conf").unwrap_or_default().lines().any(is_listed);
    address.port() == 53 && (address.ip().is_loopback() || listed())
}

/// Whether a request to `host` is known to change nothing there.
pub fn is_read(request: &Request<impl Body>, host: &str) -> bool {
    let headers = request.headers();
    if headers.contains_key(UPGRADE) || METHOD_OVERRIDES.iter().any(|name| headers.contains_key(*name)) {
        return false;
    }
    match *request.method() {
        Method::GET | Method::HEAD => request.body().is_end_stream(),
        Method::POST => is_reading_call_of_hub(request.uri().path(), host),
        _ => false,
    }
}

fn is_reading_call_of_hub(path: &str, host: &str) -> bool {
    let is_repository = |kind| ["models", "datasets", "spaces", "kernels"].contains(&kind);
    match Vec::from_iter(path.split('/'))[..] {
        // A program may choose a mirror as it runs, and no other service has these paths.
        [.., "api", kind, _, "paths-info", _] | [.., "api", kind, _, _, "paths-info", _] => {
            is_repository(kind)
        }
        [.., "api", "buckets", _, _, "paths-info"] => true,
        // The second refreshes a login.
        [.., "api", "validate-yaml"] | [.., "oauth", "token"] => {
            let endpoint = env::var("HF_ENDPOINT").ok().and_then(|url| url.parse::<Uri>().ok());
            host == "huggingface.co"
                || endpoint.is_some_and(|url| url.host().map(plain_name) == Some(host.into()))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowing(host: &str) -> Policy {
        Policy { allowed: vec![host.parse().unwrap()], ..Policy::default() }
    }

    #[test]
    fn a_host_is_a_name_an_address_or_a_socket_and_never_a_url() {
        assert_eq!("DB.example.com.".parse(), Ok(Host::Ip("db.example.com".into(), None)));
        assert_eq!("[::1]:80".parse(), Ok(Host::Ip("::1".into(), Some(80))));
        assert_eq!("/run/a.sock".parse(), Ok(Host::Socket("/run/a.sock".into())));
        for text in
            ["", "https://example.com", "example.com:http", "me@example.com:1", "*.example.com", "a,b"]
        {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_address_is_open_only_if_every_name_that_leads_to_it_is() {
        let allows = |host, names: &[&str]| {
            let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
            allowing(host).allows_address("192.0.2.1:443".parse().unwrap(), &names)
        };
        assert!(allows("scratch.example", &["scratch.example", "192.0.2.1"]));
        assert!(allows("192.0.2.1:443", &["weights.example"]));
        assert!(!allows("scratch.example", &["weights.example", "scratch.example"]));
        assert!(!allows("scratch.example:80", &["scratch.example"]));
    }

    #[test]
    fn only_what_is_known_to_read_is_a_read() {
        let table = [
            ("GET", "/a", "", true),
            ("HEAD", "/a", "", true),
            ("GET", "/a", "a body", false),
            ("DELETE", "/a", "", false),
            ("POST", "/api/models/me/model/paths-info/main", "paths=a", true),
            ("POST", "/api/datasets/squad/paths-info/refs%2Fpr%2F1", "paths=a", true),
            ("POST", "/api/models/me/model/commit/paths-info", "", false),
            ("PUT", "/api/models/me/model/paths-info/main", "", false),
            ("POST", "/oauth/token", "", false),
        ];
        for (method, path, body, expected) in table {
            let request = Request::builder().method(method).uri(path).body(body.to_owned()).unwrap();
            assert_eq!(is_read(&request, "store.example"), expected, "{method} {path}");
        }
        assert!(is_read(&Request::post("/oauth/token").body(String::new()).unwrap(), "huggingface.co"));
        for header in ["Upgrade", "X-HTTP-Method-Override"] {
            assert!(!is_read(
                &Request::get("/").header(header, "x").body(String::new()).unwrap(),
                "a.example"
            ));
        }
    }
}
