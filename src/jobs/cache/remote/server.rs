//! GET and PUT requests to the remote cache, and the notes about those that fail.
//!
//! The token, a password in the URL and the URL's query are secrets. A server may repeat them, so no note quotes
//! anything that the server has sent.
//!
//! The *remote cache* is an HTTP server that holds the results of device links. Each result is an *entry*, at the URL
//! `FOLDER/HASH`, and travels compressed as a *packet*. No failure here fails the link: it becomes a *note*, a
//! `Diagnostic` that the user is shown. `RemoteCache` calls this file from its threads.

use std::{fmt::Display, io, sync::Arc, time::Duration};

use blake3::Hash;
use ureq::{
    Agent, Proxy, RequestBuilder, ResponseExt,
    config::RedirectAuthHeaders,
    http::{StatusCode, header},
    tls::{RootCerts, TlsConfig},
};

use super::{
    RemoteSettings,
    address::Address,
    packet::{self, PacketError},
};
use crate::{base::Diagnostic, jobs::cache::BypassReason};

/// How long a connection may be silent. A link stops waiting much sooner, so this only frees the thread of a request
/// that nobody waits for any more.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How much of a server's error page is read. The connection can be used again only if the whole page has been read,
/// but a longer page is not worth that.
const MAX_ERROR_PAGE: u64 = 16 << 10;
const REDIRECT_HELP: &str = "name the place that it redirects to in FATLINK_CACHE_URL";

/// An HTTP client for one remote cache.
pub(super) struct Server {
    agent: Agent,
    address: Address,
}

impl Server {
    pub(super) fn new(settings: &RemoteSettings, connections: usize) -> Result<Self, BypassReason> {
        let address = Address::new(settings)?;
        // ring has no post-quantum key exchange, but rustls's other provider is a large C library to build and ship.
        #[allow(deprecated)]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(address.is_https)
            // A proxy could read the token and the code in a request that is not encrypted.
            .proxy(if address.is_https { Proxy::try_from_env() } else { None })
            .redirect_auth_headers(RedirectAuthHeaders::Never)
            .http_status_as_error(false)
            .user_agent(concat!("fatlink/", env!("CARGO_PKG_VERSION")))
            .max_idle_connections(connections)
            .max_idle_connections_per_host(connections)
            .timeout_per_read(Some(IDLE_TIMEOUT))
            .timeout_per_write(Some(IDLE_TIMEOUT));
        Ok(Self { agent: config.build().new_agent(), address })
    }

    /// Returns the URL without its secrets.
    pub(super) fn folder(&self) -> &str {
        &self.address.folder
    }

    /// Downloads an entry and checks it. Returns `None` if the server has none of that name or it is no longer wanted.
    pub(super) fn download(&self, name: &Hash, is_wanted: impl Fn() -> bool) -> Result<Option<Vec<u8>>, Diagnostic> {
        if !is_wanted() {
            return Ok(None);
        }
        let url = self.url(name);
        let mut response = self.send(|| self.authorized(self.agent.get(&url)).call())?;
        match response.status() {
            StatusCode::OK => match packet::read(name, response.into_body().into_reader(), is_wanted) {
                Ok(entry) => Ok(Some(entry)),
                Err(PacketError::Cancelled) => Ok(None),
                Err(fault) => Err(self.note(format_args!("has sent an answer that is not used: {fault}"))),
            },
            StatusCode::NOT_FOUND | StatusCode::GONE | StatusCode::NO_CONTENT => {
                let _ = response.body_mut().with_config().limit(MAX_ERROR_PAGE).read_to_vec();
                Ok(None)
            }
            status if *response.get_uri() != *url => {
                let note = self.note(format_args!("has redirected a download, which then ended with {status}"));
                Err(note.help(format!("the token follows no redirect; {REDIRECT_HELP}")))
            }
            status => Err(self.refusal("a download", status)),
        }
    }

    pub(super) fn upload(&self, name: &Hash, packet: &[u8]) -> Result<(), Diagnostic> {
        let response = self.send(|| {
            // The body is the user's code, which goes to no place but the one that the user has named.
            let request = self.agent.put(self.url(name)).config().max_redirects(0).build();
            self.authorized(request).content_type("application/octet-stream").send(packet)
        })?;
        if response.status().is_success() { Ok(()) } else { Err(self.refusal("an upload", response.status())) }
    }

    /// Returns the note about a link that has used up its timeout.
    pub(super) fn too_slow(&self, timeout: Duration) -> Diagnostic {
        self.note(format_args!("is slow, and the link stopped waiting for it after {} s", timeout.as_secs_f64()))
            .help("FATLINK_CACHE_TIMEOUT=SECONDS lets a link wait longer")
    }

    fn url(&self, name: &Hash) -> String {
        format!("{}/{name}{}", self.address.folder, self.address.query)
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.address.authorization {
            Some(value) => request.header(header::AUTHORIZATION, value),
            None => request,
        }
    }

    /// Makes a request, and once more if the connection fails, since the server may just have closed an idle one.
    fn send<T>(&self, request: impl Fn() -> Result<T, ureq::Error>) -> Result<T, Diagnostic> {
        let result = match request() {
            Err(ureq::Error::Io(_)) => request(),
            result => result,
        };
        result.map_err(|error| self.failure(&error))
    }

    /// Returns the note about a request that got no answer.
    fn failure(&self, error: &ureq::Error) -> Diagnostic {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        use ureq::Error::*;

        let tls_error = match error {
            Rustls(cause) => Some(cause),
            Io(cause) => cause.get_ref().and_then(|cause| cause.downcast_ref()),
            _ => None,
        };
        match (tls_error, error) {
            (Some(cause @ rustls::Error::InvalidCertificate(_)), _) => self
                .note(format_args!("is not trusted: {cause}"))
                .help("SSL_CERT_FILE can name the certificates to trust"),
            (Some(cause), _) => self.unreachable(cause),
            (None, Io(cause)) if matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
                self.note("has closed the connection during a request")
            }
            (None, Io(cause)) => self.unreachable(cause),
            (None, HostNotFound | ConnectionFailed | Timeout(_)) => self.unreachable(error),
            (None, ConnectProxyFailed(_)) => self.unreachable("the proxy has refused"),
            (None, TooManyRedirects | RedirectFailed | RequireHttpsOnly(_) | BadUri(_)) => {
                self.note("has sent a redirect that is not followed").help(REDIRECT_HELP)
            }
            (None, _) => self.note("has sent an answer that is not valid HTTP"),
        }
    }

    fn unreachable(&self, cause: impl Display) -> Diagnostic {
        let note = self.note(format_args!("cannot be reached: {cause}"));
        match self.agent.config().proxy() {
            Some(_) => note.help("a proxy is set; to go past it, add the server's full name to NO_PROXY"),
            None => note,
        }
    }

    /// Returns the note about a request that the server has turned down.
    fn refusal(&self, request: &str, status: StatusCode) -> Diagnostic {
        let note = self.note(format_args!("has answered {request} with {status}"));
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.address.authorization.is_none() => {
                note.help("give a token in FATLINK_CACHE_TOKEN, or in the file that FATLINK_CACHE_TOKEN_FILE names")
            }
            StatusCode::PAYLOAD_TOO_LARGE => {
                note.help("raise the server's limit, which is client_max_body_size in nginx")
            }
            _ if status.is_redirection() && status != StatusCode::NOT_MODIFIED => note.help(REDIRECT_HELP),
            _ => note,
        }
    }

    /// Makes a note in which `predicate` completes a sentence whose subject is this server.
    fn note(&self, predicate: impl Display) -> Diagnostic {
        Diagnostic::new(format!("the remote cache {} {predicate}", self.address.folder))
    }
}
