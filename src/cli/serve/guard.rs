//! Who may ask.

use std::net::IpAddr;

use hyper::{
    HeaderMap, Method, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
    http::uri::Authority,
};
use subtle::ConstantTimeEq;

use super::refusal::{Outcome, Refusal};

pub enum Guard {
    /// Those who have this key.
    Key(String),
    /// Programs on this machine, which know it by this name or as loopback, but no web page in its browser.
    Local(String),
    /// Any program.
    Open,
}

impl Guard {
    pub fn check(&self, method: &Method, headers: &HeaderMap) -> Outcome {
        let header =
            |name| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok()).unwrap_or("");
        match self {
            Guard::Key(key) => {
                let (scheme, token) = header(AUTHORIZATION).split_once(' ').unwrap_or_default();
                if scheme.eq_ignore_ascii_case("bearer")
                    && token.trim().as_bytes().ct_eq(key.as_bytes()).into()
                {
                    return Ok(());
                }
                let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
                return Err(Refusal::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"));
            }
            // A page whose own name resolves to 127.0.0.1 still sends that name.
            Guard::Local(name) if !is_local(header(HOST), name) => {
                let message = "the Host header is not this machine's; to be reached by another name, the server needs --api-key";
                return Err(Refusal::new(StatusCode::FORBIDDEN, message));
            }
            _ => {}
        }
        // Any page may post a form or plain text to any server, but JSON only where the server allows that.
        let media = header(CONTENT_TYPE).split(';').next().unwrap_or("").trim();
        if method == Method::POST && !media.eq_ignore_ascii_case("application/json") {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the Content-Type must be application/json",
            ));
        }
        Ok(())
    }
}

fn is_local(host: &str, own_name: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        ["localhost", own_name].iter().any(|known| name.eq_ignore_ascii_case(known))
            || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}
