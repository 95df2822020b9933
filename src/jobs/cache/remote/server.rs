//! GET and PUT requests to the remote cache.
//!
//! The token, a password in the URL and the URL's query are secrets. A server may repeat them, so no message quotes
//! anything that the server has sent.

use std::{env, fmt, fs::File, io::Read, path::Path, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use blake3::Hash;
use ureq::{
    Agent, BodyReader, Proxy, RequestBuilder,
    config::RedirectAuthHeaders,
    http::{HeaderValue, StatusCode, Uri, header},
    tls::{RootCerts, TlsConfig},
};

use super::RemoteSettings;
use crate::{base::Diagnostic, jobs::cache::Reason};

const TOKEN_VARIABLE: &str = "FATLINK_CACHE_TOKEN";
const MAX_TOKEN_SIZE: u64 = 64 << 10;
/// A link stops waiting much sooner. This only frees the thread of a request that nobody waits for any more.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Server {
    agent: Agent,
    /// The URL without its secrets or a final slash.
    folder: String,
    /// The URL's query with its question mark, or nothing.
    query: String,
    authorization: Option<HeaderValue>,
}

impl Server {
    pub(super) fn new(settings: &RemoteSettings, connections: usize) -> Result<Self, Reason> {
        let url = Url::parse(settings.url.as_deref().unwrap_or_default()).ok_or(
            "FATLINK_CACHE_URL is not of the form http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH]; \
             write `/`, `?`, `#` and `@` in a password as %2F, %3F, %23 and %40",
        )?;
        let bearer = token(settings.token_file.as_deref())?.map(|token| format!("Bearer {token}"));
        let basic = url.login.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)));
        let authorization = bearer.or(basic).map(HeaderValue::try_from).transpose();
        let authorization = authorization.map_err(|_| "the token has more than one line, or a control character")?;

        // ring has no post-quantum key exchange, but rustls's other provider is a large C library to build and ship.
        #[allow(deprecated)]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(url.is_https)
            // A proxy could read the token and the code in a request that is not encrypted.
            .proxy(Proxy::try_from_env().filter(|_| url.is_https))
            .redirect_auth_headers(RedirectAuthHeaders::Never)
            .http_status_as_error(false)
            .user_agent(concat!("fatlink/", env!("CARGO_PKG_VERSION")))
            .max_idle_connections(connections)
            .max_idle_connections_per_host(connections)
            .timeout_per_read(Some(IDLE_TIMEOUT))
            .timeout_per_write(Some(IDLE_TIMEOUT));
        Ok(Self { agent: config.build().new_agent(), folder: url.folder, query: url.query, authorization })
    }

    /// Gives the body of an entry, or `None` if the server has none of that name.
    pub(super) fn get(&self, name: &Hash) -> Result<Option<BodyReader<'static>>, Diagnostic> {
        let mut response = self.send(|| self.authorized(self.agent.get(self.url(name))).call())?;
        match response.status() {
            StatusCode::OK => Ok(Some(response.into_body().into_reader())),
            StatusCode::NOT_FOUND | StatusCode::GONE | StatusCode::NO_CONTENT => {
                // The connection is used again only if the server's error page has been read.
                let _ = response.body_mut().with_config().limit(16 << 10).read_to_vec();
                Ok(None)
            }
            status => Err(self.refusal("a download", status)),
        }
    }

    pub(super) fn put(&self, name: &Hash, body: &[u8]) -> Result<(), Diagnostic> {
        let response = self.send(|| {
            // The body is the user's code, which goes to no place but the one that the user has named.
            let request = self.agent.put(self.url(name)).config().max_redirects(0).build();
            self.authorized(request).content_type("application/octet-stream").send(body)
        })?;
        if response.status().is_success() { Ok(()) } else { Err(self.refusal("an upload", response.status())) }
    }

    /// The note `the remote cache URL VERB OBJECT`.
    pub(super) fn trouble(&self, verb: &str, object: &dyn fmt::Display) -> Diagnostic {
        Diagnostic::new(format!("the remote cache {} {verb} {object}", self.folder))
    }

    fn url(&self, name: &Hash) -> String {
        format!("{}/{name}{}", self.folder, self.query)
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.authorization {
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

    fn failure(&self, error: &ureq::Error) -> Diagnostic {
        use ureq::Error::*;
        let tls_error = match error {
            Rustls(cause) => Some(cause),
            Io(cause) => cause.get_ref().and_then(|cause| cause.downcast_ref()),
            _ => None,
        };
        match (tls_error, error) {
            (Some(cause @ rustls::Error::InvalidCertificate(_)), _) => {
                self.trouble("is not trusted:", cause).help("SSL_CERT_FILE can name the certificates to trust")
            }
            (Some(cause), _) => self.trouble("cannot be reached:", cause),
            (None, Io(cause)) => self.trouble("cannot be reached:", cause),
            (None, HostNotFound | ConnectionFailed | Timeout(_)) => self.trouble("cannot be reached:", error),
            (None, ConnectProxyFailed(_)) => self.trouble("cannot be reached", &"through the proxy"),
            (None, TooManyRedirects | RedirectFailed | RequireHttpsOnly(_) | BadUri(_)) => {
                self.trouble("has sent", &"a redirect that is not followed")
            }
            (None, _) => self.trouble("has sent", &"an answer that is not HTTP"),
        }
    }

    fn refusal(&self, request: &str, status: StatusCode) -> Diagnostic {
        let note = self.trouble("has answered", &format_args!("{request} with {status}"));
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.authorization.is_none() => {
                note.help(format!("give a token in {TOKEN_VARIABLE}, or in the file that {TOKEN_VARIABLE}_FILE names"))
            }
            StatusCode::PAYLOAD_TOO_LARGE => {
                note.help("raise the server's limit, which is client_max_body_size in nginx")
            }
            _ if status.is_redirection() => note.help("name the place that it redirects to in FATLINK_CACHE_URL"),
            _ => note,
        }
    }
}

/// The token from the file if one is named, and otherwise from the environment.
fn token(file: Option<&Path>) -> Result<Option<String>, Reason> {
    let mut bytes = Vec::new();
    match file {
        Some(path) => {
            let read = File::open(path).and_then(|file| file.take(MAX_TOKEN_SIZE).read_to_end(&mut bytes));
            // The path is not shown, since a token is easily put in its place.
            read.map_err(|cause| format!("cannot read the file that {TOKEN_VARIABLE}_FILE names: {cause}"))?;
        }
        None => bytes = env::var_os(TOKEN_VARIABLE).unwrap_or_default().into_encoded_bytes(),
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Some(text.trim().to_owned()).filter(|token| !token.is_empty()))
}

/// The parts of the cache's URL.
#[derive(Debug, PartialEq, Eq)]
struct Url {
    is_https: bool,
    /// `USER:PASSWORD`, with its percent escapes decoded.
    login: Option<Vec<u8>>,
    folder: String,
    query: String,
}

impl Url {
    fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.trim().parse().ok()?;
        let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
        let authority = uri.authority()?.as_str();
        let (login, host) = authority.rsplit_once('@').map_or((None, authority), |(login, host)| (Some(login), host));
        // An `@` after the host means that a mark in the password was taken for the host's end.
        let has_split_password = text.matches('@').count() != authority.matches('@').count();
        if has_split_password || uri.host()?.is_empty() {
            return None;
        }
        Some(Self {
            is_https: scheme == "https",
            login: login.map(|login| percent_encoding::percent_decode_str(login).collect()),
            folder: format!("{scheme}://{host}{}", uri.path().trim_end_matches('/')),
            query: uri.query().map(|query| format!("?{query}")).unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_urls_secrets_are_kept_apart_from_its_folder() {
        let url = Url::parse(" HTTPS://me:p%40ss@host:8443/team/cache/?sig=1\r\n").unwrap();
        assert_eq!(url.folder, "https://host:8443/team/cache");
        assert_eq!((url.is_https, url.login.as_deref(), &*url.query), (true, Some(&b"me:p@ss"[..]), "?sig=1"));
        assert_eq!(Url::parse("http://[::1]:80").unwrap().folder, "http://[::1]:80");
        for text in ["", "host/cache", "ftp://host", "http://", "http://me:12/34@host", "http://me:12#34@host"] {
            assert_eq!(Url::parse(text), None, "{text}");
        }
    }
}
