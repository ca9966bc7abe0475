//! How ranks find each other. All connect to rank 0, which checks that they agree with it and
//! then tells them where the others listen.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frame::{Frame, Message, RemoteError};
use super::{DistKey, Mesh, Topology};
use crate::error::{Error, ErrorKind, Result, failed, listed, require};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How long an unauthenticated connection can hold up the others.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a failed rendezvous goes on telling late ranks the reason.
const REFUSAL_PERIOD: Duration = Duration::from_secs(2);

/// How often a rank logs that it is waiting for others.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// What all ranks must agree on, by name.
pub type AgreedSettings = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Rendezvous {
    pub topology: Topology,
    /// Where rank 0 listens.
    pub address: SocketAddr,
    pub key: DistKey,
    /// For the rendezvous, and afterwards for any one wait on a rank.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    node: usize,
    address: SocketAddr,
    /// The error says why the rank could not start.
    settings: Result<AgreedSettings, RemoteError>,
}

/// Every rank's address.
type Welcome = Result<Vec<SocketAddr>, RemoteError>;

fn write_json(stream: &TcpStream, value: &impl Serialize) -> io::Result<()> {
    Frame::from(Message::Json(serde_json::to_value(value)?)).write(stream)
}

fn read_json<T: DeserializeOwned>(mut stream: &TcpStream) -> io::Result<T> {
    match Frame::read(&mut stream)?.message {
        Message::Json(json) => Ok(serde_json::from_value(json)?),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    listener.local_addr().map(|address| (listener, address))
}

/// Accepts a connection, or else sleeps until it is time to try again.
fn poll(listener: &TcpListener) -> Option<(TcpStream, SocketAddr)> {
    listener.accept().inspect_err(|_| std::thread::sleep(POLL_INTERVAL)).ok()
}

impl Rendezvous {
    /// Takes rank 0's port, which may be any free one.
    pub fn open(&mut self) -> Result<TcpListener> {
        let refused = |error| failed!("cannot listen on dist_init_addr {}: {error}", self.address);
        let listener;
        (listener, self.address) = listen(self.address).map_err(refused)?;
        Ok(listener)
    }

    /// Rank 0's part. `check` is called while it waits, and may end the wait.
    pub fn host(
        &self,
        listener: TcpListener,
        settings: &AgreedSettings,
        check: impl Fn() -> Result<()>,
    ) -> Result<Mesh> {
        let mut streams: Vec<_> = (0..self.topology.world_size()).map(|_| None).collect();
        let mut addresses = vec![self.address; streams.len()];
        let admitted = self.admit(&listener, 0, &mut streams, check, |hello: Hello| {
            hello.agrees(settings)?;
            addresses.get_mut(hello.rank).into_iter().for_each(|slot| *slot = hello.address);
            Ok(hello.rank)
        });
        let welcome: Welcome = admitted.as_ref().map(|()| addresses).map_err(RemoteError::from);
        // A rank that has gone meanwhile shows as lost in the first round.
        streams.iter().flatten().for_each(|stream| drop(write_json(stream, &welcome)));
        if admitted.is_err() && self.topology.nnodes > 1 {
            self.refuse_late_ranks(&listener, &welcome);
        }
        admitted.and_then(|()| Mesh::new(self.topology, 0, streams, self.timeout))
    }

    /// The other ranks of a refused node are connecting too. If the port just closed, that node
    /// might report the closed port instead of the reason.
    fn refuse_late_ranks(&self, listener: &TcpListener, refusal: &Welcome) {
        let start = Instant::now();
        while start.elapsed() < REFUSAL_PERIOD {
            if let Some((stream, _)) = poll(listener) {
                self.handshake::<Hello>(&stream).and_then(|_| write_json(&stream, refusal)).ok();
            }
        }
    }

    /// Any other rank's part.
    pub fn join(&self, rank: usize, settings: Result<AgreedSettings, RemoteError>) -> Result<Mesh> {
        let greet = || {
            let first = self.connect(self.address)?;
            let (listener, address) = listen(SocketAddr::new(first.local_addr()?.ip(), 0))?;
            let node = self.topology.node_of(rank);
            write_json(&first, &Hello { rank, node, address, settings })?;
            Ok((read_json::<Welcome>(&first)?, first, listener))
        };
        let cannot_join = |whom: String, address, error: io::Error| {
            let is_refused = error.kind() == io::ErrorKind::PermissionDenied;
            let kind = if is_refused { ErrorKind::Invalid } else { ErrorKind::Unavailable };
            Error::new(kind, format!("cannot join {whom} at {address}: {error}"))
        };
        let (welcome, first, listener) =
            greet().map_err(|error| cannot_join("node 0".to_owned(), self.address, error))?;
        let mut streams = vec![Some(first)];
        let addresses = welcome.map_err(RemoteError::into_error)?;
        for (peer, address) in addresses.into_iter().enumerate().skip(1) {
            let introduce =
                || self.connect(address).and_then(|link| write_json(&link, &rank).map(|()| link));
            let failed = |error| cannot_join(self.topology.rank_name(peer), address, error);
            streams.push((peer < rank).then(introduce).transpose().map_err(failed)?);
        }
        self.admit(&listener, rank, &mut streams, || Ok(()), Ok)?;
        Mesh::new(self.topology, rank, streams, self.timeout)
    }

    /// Retries until the timeout, since nodes start in any order.
    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let start = Instant::now();
        let stream = loop {
            match TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT) {
                Ok(stream) => break stream,
                Err(_) if start.elapsed() < self.timeout => std::thread::sleep(10 * POLL_INTERVAL),
                Err(error) => {
                    return Err(io::Error::other(format!("{}: {error}", self.timed_out())));
                }
            }
        };
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.timeout))?;
        self.key.authenticate_as_client(&stream).map(|()| stream)
    }

    /// Accepts connections from the ranks above `this_rank`. A failed handshake is not an error,
    /// or anyone could keep an engine from starting.
    fn admit<T: DeserializeOwned>(
        &self,
        listener: &TcpListener,
        this_rank: usize,
        streams: &mut [Option<TcpStream>],
        check: impl Fn() -> Result<()>,
        mut rank_of: impl FnMut(T) -> Result<usize>,
    ) -> Result<()> {
        let start = Instant::now();
        let mut next_log = LOG_INTERVAL;
        let mut last_refusal = String::new();
        while streams[this_rank + 1..].iter().any(Option::is_none) {
            check()?;
            let absent = || {
                let ranks = (this_rank + 1..streams.len()).filter(|&rank| streams[rank].is_none());
                listed(&ranks.map(|rank| self.topology.rank_name(rank)).collect::<Vec<_>>())
            };
            if start.elapsed() > self.timeout {
                return Err(failed!("{}, without {}{last_refusal}", self.timed_out(), absent()));
            }
            if start.elapsed() > next_log {
                next_log = start.elapsed() + LOG_INTERVAL;
                tracing::info!("waiting for {}{last_refusal}", absent());
            }
            let Some((stream, from)) = poll(listener) else { continue };
            let hello = match self.handshake(&stream) {
                Ok(hello) => hello,
                Err(error) => {
                    let refusal = format!("; a caller from {} was refused: {error}", from.ip());
                    // Once for all of a node's ranks, and not for a probe of the port.
                    if error.kind() == io::ErrorKind::PermissionDenied && refusal != last_refusal {
                        tracing::warn!("still waiting for {}{refusal}", absent());
                    }
                    last_refusal = refusal;
                    continue;
                }
            };
            let rank = rank_of(hello).and_then(|rank| {
                let is_new = rank > this_rank && streams.get(rank).is_some_and(Option::is_none);
                require!(is_new, "two nodes have node_rank {}", self.topology.node_of(rank));
                Ok(rank)
            });
            let refuse = |error: &Error| drop(write_json(&stream, &Welcome::Err(error.into())));
            let rank = rank.inspect_err(refuse)?;
            streams[rank] = Some(stream);
        }
        Ok(())
    }

    fn handshake<T: DeserializeOwned>(&self, stream: &TcpStream) -> io::Result<T> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        self.key.authenticate_as_server(stream).and_then(|()| read_json(stream))
    }

    fn timed_out(&self) -> String {
        format!("dist_timeout, {} s, has passed", self.timeout.as_secs_f64())
    }
}

impl Hello {
    fn agrees(&self, ours: &AgreedSettings) -> Result<()> {
        let Self { rank, node, settings, .. } = self;
        let theirs =
            settings.clone().map_err(|error| error.into_error().within(format!("rank {rank}")))?;
        let differences = ours.iter().filter_map(|(name, value)| {
            let other = theirs.get(name).map_or("nothing", String::as_str);
            (other != value).then(|| format!("its {name} is {other}, not {value}"))
        });
        let found = differences.collect::<Vec<_>>().join("; ");
        require!(found.is_empty(), "node {node} disagrees with node 0: {found}");
        Ok(())
    }
}
