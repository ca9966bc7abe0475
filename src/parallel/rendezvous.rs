//! How ranks find each other. All call rank 0, which checks that they agree with it and then tells
//! them where the others listen.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frame::{Frame, Note, RemoteError};
use super::{DistKey, Mesh, Topology};
use crate::error::{Error, ErrorKind, Result, failed, invalid, listed, require};

const GLANCE: Duration = Duration::from_millis(10);

/// How long a caller that may be a stranger can hold up the others.
const INTRODUCTION: Duration = Duration::from_secs(5);

/// How long a meeting that has failed goes on saying why.
const LATECOMERS: Duration = Duration::from_secs(2);

/// How often a rank that waits for others says so.
const REMINDER: Duration = Duration::from_secs(10);

/// What all ranks must agree on, by name.
pub type AgreedSettings = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Rendezvous {
    pub topology: Topology,
    /// Rank 0's.
    pub address: SocketAddr,
    pub key: DistKey,
    /// For the meeting, and afterwards for any one wait on a rank.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    node: usize,
    address: SocketAddr,
    /// Or why it could not start.
    terms: Result<AgreedSettings, RemoteError>,
}

/// Every rank's address.
type Welcome = Result<Vec<SocketAddr>, RemoteError>;

fn say(stream: &TcpStream, what: &impl Serialize) -> io::Result<()> {
    Frame::write(stream, &Note::Json(serde_json::to_value(what)?), &[], &[])
}

fn receive_json<T: DeserializeOwned>(mut stream: &TcpStream) -> io::Result<T> {
    match Frame::read(&mut stream)?.note {
        Note::Json(json) => Ok(serde_json::from_value(json)?),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    listener.local_addr().map(|address| (listener, address))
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
        terms: &AgreedSettings,
        check: impl Fn() -> Result<()>,
    ) -> Result<Mesh> {
        let mut streams: Vec<_> = (0..self.topology.world_size()).map(|_| None).collect();
        let mut addresses = vec![self.address; streams.len()];
        let admitted = self.admit(&listener, 0, &mut streams, check, |hello: Hello| {
            hello.agrees(terms)?;
            addresses.get_mut(hello.rank).into_iter().for_each(|own| *own = hello.address);
            Ok(hello.rank)
        });
        let welcome: Welcome = admitted.as_ref().map(|()| addresses).map_err(RemoteError::from);
        // One that has gone meanwhile shows as lost in the first round.
        streams.iter().flatten().for_each(|stream| drop(say(stream, &welcome)));
        if admitted.is_err() && self.topology.nnodes > 1 {
            self.turn_away(&listener, &welcome);
        }
        admitted.and_then(|()| Mesh::new(self.topology, 0, streams, self.timeout))
    }

    /// A refused rank's siblings are calling too. If the port just closed, their node might report
    /// that instead of the reason.
    fn turn_away(&self, listener: &TcpListener, refusal: &Welcome) {
        let start = Instant::now();
        while start.elapsed() < LATECOMERS {
            let Ok((stream, _)) = listener.accept() else {
                std::thread::sleep(GLANCE);
                continue;
            };
            self.introduction::<Hello>(&stream).and_then(|_| say(&stream, refusal)).ok();
        }
    }

    /// Any other rank's part.
    pub fn join(&self, rank: usize, terms: Result<AgreedSettings, RemoteError>) -> Result<Mesh> {
        let attend = || {
            let first = self.call(self.address)?;
            let (listener, address) = listen(SocketAddr::new(first.local_addr()?.ip(), 0))?;
            say(&first, &Hello { rank, node: self.topology.node_of(rank), address, terms })?;
            Ok((receive_json::<Welcome>(&first)?, first, listener))
        };
        let unmet = |whom: String, address, error: io::Error| {
            let is_refused = error.kind() == io::ErrorKind::PermissionDenied;
            let kind = if is_refused { ErrorKind::Invalid } else { ErrorKind::Unavailable };
            Error::new(kind, format!("cannot join {whom} at {address}: {error}"))
        };
        let (welcome, first, listener) =
            attend().map_err(|error| unmet("node 0".to_owned(), self.address, error))?;
        let mut streams = vec![Some(first)];
        for (peer, address) in
            welcome.map_err(RemoteError::into_error)?.into_iter().enumerate().skip(1)
        {
            let introduce = || self.call(address).and_then(|own| say(&own, &rank).map(|()| own));
            let stream = (peer < rank).then(introduce).transpose();
            streams.push(
                stream.map_err(|error| unmet(self.topology.rank_name(peer), address, error))?,
            );
        }
        self.admit(&listener, rank, &mut streams, || Ok(()), Ok)?;
        Mesh::new(self.topology, rank, streams, self.timeout)
    }

    /// Tries until it is answered, since nodes start in any order.
    fn call(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let start = Instant::now();
        let stream = loop {
            match TcpStream::connect_timeout(&address, INTRODUCTION) {
                Ok(stream) => break stream,
                Err(_) if start.elapsed() < self.timeout => std::thread::sleep(10 * GLANCE),
                Err(error) => return Err(io::Error::other(format!("{}: {error}", self.timeout()))),
            }
        };
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.timeout))?;
        self.key.call(&stream).map(|()| stream)
    }

    /// Fills `streams` with those of the ranks above `own`. A stranger is turned away and ends
    /// nothing, or anyone could keep an engine from starting.
    fn admit<T: DeserializeOwned>(
        &self,
        listener: &TcpListener,
        own: usize,
        streams: &mut [Option<TcpStream>],
        check: impl Fn() -> Result<()>,
        mut rank_of: impl FnMut(T) -> Result<usize>,
    ) -> Result<()> {
        let start = Instant::now();
        let mut next_reminder = REMINDER;
        let mut stranger = String::new();
        while streams[own + 1..].iter().any(Option::is_none) {
            check()?;
            let absent = || {
                let ranks = (own + 1..streams.len()).filter(|&rank| streams[rank].is_none());
                listed(&ranks.map(|rank| self.topology.rank_name(rank)).collect::<Vec<_>>())
            };
            if start.elapsed() > self.timeout {
                return Err(failed!("{}, without {}{stranger}", self.timeout(), absent()));
            }
            if start.elapsed() > next_reminder {
                next_reminder = start.elapsed() + REMINDER;
                tracing::info!("waiting for {}{stranger}", absent());
            }
            let Ok((stream, from)) = listener.accept() else {
                std::thread::sleep(GLANCE);
                continue;
            };
            let introduction = match self.introduction(&stream) {
                Ok(introduction) => introduction,
                Err(error) => {
                    let refusal = format!("; a caller from {} was refused: {error}", from.ip());
                    // Once for all of a node's ranks, and not for a probe of the port.
                    if error.kind() == io::ErrorKind::PermissionDenied && refusal != stranger {
                        tracing::warn!("still waiting for {}{refusal}", absent());
                    }
                    stranger = refusal;
                    continue;
                }
            };
            let rank = rank_of(introduction).and_then(|rank| {
                let is_new = rank > own && streams.get(rank).is_some_and(Option::is_none);
                require!(is_new, "two nodes have node_rank {}", self.topology.node_of(rank));
                Ok(rank)
            });
            let refuse = |error: &Error| drop(say(&stream, &Welcome::Err(error.into())));
            let rank = rank.inspect_err(refuse)?;
            streams[rank] = Some(stream);
        }
        Ok(())
    }

    fn introduction<T: DeserializeOwned>(&self, stream: &TcpStream) -> io::Result<T> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(INTRODUCTION))?;
        self.key.answer(stream).and_then(|()| receive_json(stream))
    }

    fn timeout(&self) -> String {
        format!("dist_timeout, {} s, has passed", self.timeout.as_secs_f64())
    }
}

impl Hello {
    fn agrees(&self, ours: &AgreedSettings) -> Result<()> {
        let Self { rank, node, terms, .. } = self;
        let theirs =
            terms.clone().map_err(|own| own.into_error().within(format!("rank {rank}")))?;
        let differences = ours.iter().filter_map(|(name, own)| {
            let other = theirs.get(name).map_or("nothing", String::as_str);
            (other != own).then(|| format!("its {name} is {other}, not {own}"))
        });
        match differences.collect::<Vec<_>>().as_slice() {
            [] => Ok(()),
            all => Err(invalid!("node {node} disagrees with node 0: {}", all.join("; "))),
        }
    }
}
