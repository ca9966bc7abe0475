//! Access control: the API key, control routes and cross-origin requests.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::body::Reply;
use super::{Failure, Shared};
use crate::options::ServerOptions;

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn forbidden(reason: impl Into<String>) -> Failure {
    Failure::new(StatusCode::FORBIDDEN, reason)
}

/// Browsers say where a request comes from, and a page can neither hide that nor forge it.
pub async fn require_same_origin(
    State(app): Shared,
    request: Request,
    next: Next,
) -> Reply<Response> {
    let headers = request.headers();
    if app.options.api_key.is_none() && app.options.address.ip().is_loopback() {
        check_host(&app.options, headers)?;
    }
    let is_same_origin = match header_text(headers, "sec-fetch-site") {
        Some(site) => ["same-origin", "none"].contains(&site),
        None => header_text(headers, "origin").is_none_or(|origin| {
            let host = header_text(headers, "host");
            origin.split_once("://").is_some_and(|(_, origin_host)| Some(origin_host) == host)
        }),
    };
    if !is_same_origin {
        return Err(forbidden("web pages on other origins may not call this server"));
    }
    Ok(next.run(request).await)
}

pub async fn require_api_key(State(app): Shared, request: Request, next: Next) -> Reply<Response> {
    app.options.api_key.iter().try_for_each(|key| check_key(key, request.headers()))?;
    Ok(next.run(request).await)
}

/// For routes that change the server's state or read its paths.
pub async fn require_control_access(
    State(app): Shared,
    request: Request,
    next: Next,
) -> Reply<Response> {
    if app.options.is_public() {
        return Err(forbidden(
            "off loopback, this route needs the server to have --api-key or --allow-unauthenticated-control",
        ));
    }
    Ok(next.run(request).await)
}

fn check_key(key: &str, headers: &HeaderMap) -> Result<(), Failure> {
    let given = header_text(headers, "authorization").and_then(|value| value.split_once(' '));
    let bearer = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let given = bearer.map_or("", |(_, token)| token.trim());
    // Digests have one length, so the comparison's time does not reveal the key's length.
    let is_right = Sha256::digest(given)[..].ct_eq(&Sha256::digest(key)[..]).into();
    let why = "the API key is missing or wrong; send `Authorization: Bearer KEY`";
    if is_right { Ok(()) } else { Err(Failure::new(StatusCode::UNAUTHORIZED, why)) }
}

/// A page whose own name has been pointed at 127.0.0.1 would count as the same origin.
fn check_host(options: &ServerOptions, headers: &HeaderMap) -> Result<(), Failure> {
    let Some(header) = header_text(headers, "host") else { return Ok(()) };
    let host = header.parse().map(|authority: Authority| authority.host().to_lowercase());
    let host = host.unwrap_or_default();
    let mut allowed = options.allowed_hosts.iter().flatten().chain([&options.host]);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_address || host == "localhost" || allowed.any(|name| name.eq_ignore_ascii_case(&host)) {
        return Ok(());
    }
    Err(forbidden(format!("this server does not answer to `{host}`; name it in --allowed-hosts")))
}
