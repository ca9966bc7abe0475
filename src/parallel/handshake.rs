//! Each end of a new connection proves that it has the engine's key, without showing it. Nothing
//! else is read from a connection until then.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::error::{Result, failed};

const MAGIC: &[u8; 8] = b"rollflow";

type Nonce = [u8; 32];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DistKey(Vec<u8>);

impl fmt::Debug for DistKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(hidden)")
    }
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(nonce)
}

fn read<const N: usize>(mut from: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn refusal() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the two have different values of dist_key")
}

impl DistKey {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn random() -> Result<Self> {
        nonce().map(|key| Self(key.into())).map_err(|error| failed!("cannot draw a key: {error}"))
    }

    /// The role is signed too, so that one end's proof cannot be sent back as the other's.
    fn proof(&self, role: &str, nonces: &[Nonce; 2]) -> io::Result<Hmac<Sha256>> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).map_err(|_| refusal())?;
        Ok(mac.chain_update(role).chain_update(nonces.as_flattened()))
    }

    pub(super) fn authenticate_as_client(&self, mut stream: &TcpStream) -> io::Result<()> {
        let our_nonce = nonce()?;
        stream.write_all(&[MAGIC.as_slice(), &our_nonce].concat())?;
        expect_magic(stream)?;
        let nonces = [our_nonce, read(stream)?];
        stream.write_all(&self.proof("caller", &nonces)?.finalize().into_bytes())?;
        self.proof("host", &nonces)?.verify_slice(&read::<32>(stream)?).map_err(|_| refusal())
    }

    /// A client with the wrong key gets zeros, from which no key can be guessed.
    pub(super) fn authenticate_as_server(&self, mut stream: &TcpStream) -> io::Result<()> {
        expect_magic(stream)?;
        let nonces = [read(stream)?, nonce()?];
        stream.write_all(&[MAGIC.as_slice(), &nonces[1]].concat())?;
        match self.proof("caller", &nonces)?.verify_slice(&read::<32>(stream)?) {
            Ok(()) => stream.write_all(&self.proof("host", &nonces)?.finalize().into_bytes()),
            Err(_) => stream.write_all(&[0; 32]).and(Err(refusal())),
        }
    }
}

fn expect_magic(stream: &TcpStream) -> io::Result<()> {
    match &read(stream)? {
        MAGIC => Ok(()),
        _ => Err(io::Error::other("the other end is no rank of rollflow")),
    }
}
