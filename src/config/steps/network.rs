//! The steps about how clients reach the server.

use std::net::ToSocketAddrs;

use super::Draft;
use crate::error::{Result, invalid, require};
use crate::options::table::MAX_COUNT;

const SPARE_CONNECTIONS: u64 = 64;

pub fn network(draft: &mut Draft) -> Result<()> {
    let host: String = draft.read("host")?;
    let found = (host.trim_matches(['[', ']']), draft.read::<u16>("port")?).to_socket_addrs();
    // IPv4 is preferred, since every client that is given `localhost` tries it.
    let address = found.ok().and_then(|found| found.min_by_key(|address| address.is_ipv6()));
    let address =
        address.ok_or_else(|| invalid!("host `{host}` is neither an address nor a known name"))?;
    match draft.get("api_key")? {
        Some(key) => require!(
            key.bytes().all(|byte| byte.is_ascii_graphic()),
            "api_key must be printable ASCII without spaces"
        ),
        None if address.ip().is_loopback() => {}
        None if draft.read("allow_unauthenticated_control")? => {
            draft.warn(&format!(
                "anyone who can reach {address} can use this server, stop it and replace its weights"
            ));
        }
        None => draft.warn(&format!(
            "anyone who can reach {address} can generate; control routes need api_key"
        )),
    }
    draft.set("address", address, "from host and port")
}

pub fn extras(draft: &mut Draft) -> Result<()> {
    let queued: u64 = draft.read("max_queued_requests")?;
    let running = queued.min(draft.read("max_running_requests")?);
    draft.set("max_running_requests", running, "no more can run than are accepted")?;
    let connections =
        (queued + SPARE_CONNECTIONS).min(MAX_COUNT).max(draft.read("max_connections")?);
    draft.set("max_connections", connections, "a full queue must not keep out control calls")
}
