//! Who may ask: a browser on this machine that knows the token, on behalf of one of the console's own pages.
//!
//! The token is in the path, because a cookie would also go to every other port of this host.

use std::fmt;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};

use crate::postgres::{Error, Result};

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Clone, Copy)]
pub struct Token(u128);

impl Token {
    pub fn random() -> Result<Self> {
        let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
        let bytes = bytes.map_err(|_| Error::Configuration("the system gives no random numbers".into()))?;
        Ok(Self(u128::from_le_bytes(bytes.expose())))
    }

    /// Compares digests, so that the time taken tells nothing.
    fn is(self, given: &str) -> bool {
        digest(&SHA256, given.as_bytes()).as_ref() == digest(&SHA256, self.to_string().as_bytes()).as_ref()
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

fn refusal(token: Token, request: &Request) -> Option<&'static str> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let host = header("host").unwrap_or_default();
    // Any port, because a tunnel may have another.
    let is_local = host.parse::<Authority>().is_ok_and(|it| ["127.0.0.1", "localhost", "[::1]"].contains(&it.host()));
    let is_foreign = header("origin").is_some_and(|origin| origin.strip_prefix("http://") != Some(host))
        || header("sec-fetch-site").is_some_and(|site| site != "same-origin");
    if !is_local {
        Some("The console answers only as 127.0.0.1 or localhost.\n")
    } else if !token.is(request.uri().path().split('/').nth(1).unwrap_or_default()) {
        Some("Open the address that rowcast console printed. It changes at each start.\n")
    } else if is_foreign && request.method() != Method::GET {
        Some("The console takes forms only from its own pages.\n")
    } else {
        None
    }
}

pub async fn admit(State(token): State<Token>, request: Request, next: Next) -> Response {
    let mut response = match refusal(token, &request) {
        Some(cause) => (StatusCode::FORBIDDEN, cause).into_response(),
        None => next.run(request).await,
    };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
