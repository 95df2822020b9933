//! Reads the remote cache's URL and token from the settings. Both may hold secrets, so no error here quotes either.
//!
//! The *remote cache* is an HTTP server that holds the results of device links, and the *token* is the bearer token for
//! it. An error here is a `BypassReason`: a text that says why the link goes on without the server.

use std::{env, fs, io::Read, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use ureq::http::{HeaderValue, Uri, header::InvalidHeaderValue};

use super::RemoteSettings;
use crate::jobs::cache::BypassReason;

const MAX_TOKEN_SIZE: u64 = 64 << 10;
const MALFORMED_URL: &str = "FATLINK_CACHE_URL must be an http or https URL with a host, and a valid port if it has one; \
                             in a password or query, write the marks / ? # @ as %2F %3F %23 %40";

/// Where requests go, with the URL's secrets kept apart from what may be shown.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) is_https: bool,
    /// The URL without its secrets or a final slash.
    pub(super) folder: String,
    /// The URL's query with its question mark. It is empty if the URL has none.
    pub(super) query: String,
    /// The value of the `Authorization` header.
    pub(super) authorization: Option<HeaderValue>,
}

impl Address {
    pub(super) fn new(settings: &RemoteSettings) -> Result<Self, BypassReason> {
        let url = settings.url.as_deref().unwrap_or_default().trim();
        if url.contains('|') {
            return Err(
                "FATLINK_CACHE_URL has attributes in ccache's manner; give a token in FATLINK_CACHE_TOKEN".into()
            );
        }
        let mut address = Self::parse(url).ok_or(MALFORMED_URL)?;
        if let Some(token) = token(settings.token_file.as_deref())? {
            let bearer = HeaderValue::try_from(format!("Bearer {token}"));
            address.authorization = Some(bearer.map_err(|_| "the token has several lines, or a control character")?);
        }
        Ok(address)
    }

    fn parse(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
        let authority = uri.authority()?.as_str();
        let (login, host) = authority.rsplit_once('@').map_or((None, authority), |(login, host)| (Some(login), host));

        // An `@` after the host means that a `/`, `?` or `#` in the password was taken for the host's end.
        let has_split_password = url.matches('@').count() != authority.matches('@').count();
        // The client would take the scheme's default in place of a port that is no number.
        let has_invalid_port = uri.host()? != host && uri.port_u16().is_none();
        if has_split_password || has_invalid_port || uri.host()?.is_empty() {
            return None;
        }
        Some(Self {
            is_https: scheme == "https",
            folder: format!("{scheme}://{host}{}", uri.path().trim_end_matches('/')),
            query: uri.query().map(|query| format!("?{query}")).unwrap_or_default(),
            authorization: login.map(basic_authorization).transpose().ok()?,
        })
    }
}

/// Makes the header value for HTTP's Basic scheme (RFC 7617). `login` is `USER:PASSWORD` or `USER`, with percent
/// escapes.
fn basic_authorization(login: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let plain: Vec<u8> = percent_encoding::percent_decode_str(&format!("{user}:{password}")).collect();
    HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(plain)))
}

/// Reads the token from `file` if one is named, and otherwise from the environment.
fn token(file: Option<&Path>) -> Result<Option<String>, BypassReason> {
    let bytes = match file {
        // The path is not shown, since a token is easily put in its place.
        Some(path) => read_token_file(path).map_err(|cause| format!("cannot read the token's file: {cause}"))?,
        None => env::var_os("FATLINK_CACHE_TOKEN").unwrap_or_default().into_encoded_bytes(),
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    match text.trim() {
        "" if file.is_some() => Err("the token's file is empty".into()),
        "" => Ok(None),
        token => Ok(Some(token.to_owned())),
    }
}

fn read_token_file(path: &Path) -> std::io::Result<Vec<u8>> {
    // A pipe could keep the link waiting, and would serve only the first of a build's links.
    if !fs::metadata(path)?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_TOKEN_SIZE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(url: &str) -> Result<Address, BypassReason> {
        Address::new(&RemoteSettings { url: Some(url.to_owned()), ..RemoteSettings::default() })
    }

    #[test]
    fn a_urls_secrets_are_kept_apart_from_its_folder() {
        let parsed = Address::parse("HTTPS://me:p%40ss@host:8443/team/cache/?sig=1").unwrap();
        assert_eq!(
            (parsed.is_https, &*parsed.folder, &*parsed.query),
            (true, "https://host:8443/team/cache", "?sig=1")
        );
        assert_eq!(parsed.authorization.unwrap(), "Basic bWU6cEBzcw==");
        assert_eq!(address(" http://[::1]:80\r\n").unwrap().folder, "http://[::1]:80");
    }

    #[test]
    fn a_url_that_could_send_or_show_a_secret_in_the_wrong_place_is_refused() {
        let split_passwords = ["http://me:12/SECRET@host", "http://me:12#SECRET@host"];
        let others =
            ["", "host/cache", "ftp://host", "http://", "http://host:80800", "http://host/|bearer-token=SECRET"];
        for url in split_passwords.into_iter().chain(others) {
            assert!(!address(url).unwrap_err().contains("SECRET"), "{url}");
        }
    }
}
