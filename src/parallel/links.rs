//! A rank's connections to all others. Each has a thread that reads and one that beats, so a rank
//! that dies or freezes is noticed whatever this one is doing.

use std::io::{self, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollflow_kernels::Tensor;
use tokio::sync::watch;

use super::Topology;
use super::frame::{Frame, Note};
use crate::error::{Error, ErrorKind, Result, failed};
use crate::sync::lock;

const BEAT: Duration = Duration::from_millis(500);

/// A rank that says nothing for this long is lost.
const SILENCE: Duration = Duration::from_secs(8);

/// Ranks that exchange tensors are at most two frames apart, so only a run of weights fills it.
const INBOX: usize = 4;

/// Why the engine is beyond use, once it has lost a rank.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<Option<String>>);

impl Health {
    pub fn check(&self) -> Result<()> {
        let lost = self.0.borrow().clone();
        lost.map_or(Ok(()), |why| Err(Error::new(ErrorKind::Unavailable, why)))
    }

    pub async fn lost(&self) -> Error {
        let why = self.0.subscribe().wait_for(Option::is_some).await.map(|why| why.clone());
        Error::new(ErrorKind::Unavailable, why.ok().flatten().unwrap_or_default())
    }
}

struct Link {
    stream: TcpStream,
    writing: Mutex<()>,
}

pub struct Links {
    topology: Topology,
    rank: usize,
    /// By rank, with none for this one.
    all: Vec<Option<Link>>,
    pub health: Health,
}

/// By rank.
pub type Inboxes = Vec<Receiver<Frame>>;

impl Links {
    pub fn open(
        topology: Topology,
        rank: usize,
        streams: Vec<Option<TcpStream>>,
    ) -> Result<(Arc<Self>, Inboxes)> {
        let link = |stream| Link { stream, writing: Mutex::default() };
        let all = streams.into_iter().map(|stream| stream.map(link)).collect();
        let links = Arc::new(Self { topology, rank, all, health: Health::default() });
        let start = |peer: usize| {
            let (frames, inbox) = mpsc::sync_channel(INBOX);
            if peer != rank {
                let (reader, beater) = (links.clone(), links.clone());
                let thread = || std::thread::Builder::new().name(format!("rank {peer}"));
                thread().spawn(move || reader.read(peer, &frames))?;
                thread().spawn(move || {
                    while beater.write(peer, &Note::Beat, &[], &[]).is_ok() {
                        std::thread::sleep(BEAT);
                    }
                })?;
            }
            Ok(inbox)
        };
        let inboxes = (0..topology.world_size()).map(start).collect::<io::Result<_>>();
        let inboxes = inboxes.inspect_err(|_| links.close());
        Ok((links, inboxes.map_err(Error::no_threads)?))
    }

    fn link(&self, peer: usize) -> io::Result<&Link> {
        self.all[peer].as_ref().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    fn write(&self, peer: usize, note: &Note, tensors: &[&Tensor], bytes: &[u8]) -> io::Result<()> {
        let link = self.link(peer)?;
        let _writing = lock(&link.writing);
        Frame::write(&link.stream, note, tensors, bytes)
    }

    pub fn send(&self, peer: usize, note: &Note, tensors: &[&Tensor], bytes: &[u8]) -> Result<()> {
        self.write(peer, note, tensors, bytes).map_err(|error| self.lose(peer, &cause(&error)))
    }

    fn read(&self, peer: usize, frames: &SyncSender<Frame>) {
        let relay = || -> io::Result<()> {
            let stream = &self.link(peer)?.stream;
            stream.set_read_timeout(Some(SILENCE))?;
            let mut stream = BufReader::with_capacity(1 << 16, stream);
            loop {
                let frame = Frame::read(&mut stream)?;
                let is_last = matches!(frame.note, Note::Farewell);
                match frame.note {
                    Note::Beat => {}
                    Note::Lost(why) => drop(self.give_up(why)),
                    _ if frames.send(frame).is_err() || is_last => return Ok(()),
                    _ => {}
                }
            }
        };
        if let Err(error) = relay() {
            self.lose(peer, &cause(&error));
        }
    }

    pub fn lose(&self, peer: usize, cause: &str) -> Error {
        self.link(peer).and_then(|link| link.stream.shutdown(Shutdown::Both)).ok();
        self.give_up(format!(
            "{} is lost: {cause}; restart the engine",
            self.topology.rank_name(peer)
        ))
    }

    /// Returns the first reason that was given. Only rank 0 closes the other links: ranks that did so
    /// themselves would be taken for the lost one.
    pub fn give_up(&self, why: String) -> Error {
        let is_first = self.health.0.send_if_modified(|lost| {
            let is_first = lost.is_none();
            lost.get_or_insert_with(|| why.clone());
            is_first
        });
        if is_first && (self.rank == 0 || self.write(0, &Note::Lost(why), &[], &[]).is_err()) {
            self.close();
        }
        self.health.check().err().unwrap_or_else(|| failed!("a rank is lost"))
    }

    /// A peer that cannot hear it has left already, which is no loss.
    pub fn say_farewell(&self) {
        (0..self.all.len()).for_each(|peer| drop(self.write(peer, &Note::Farewell, &[], &[])));
    }

    /// Ends every wait on a link, here and at its other end.
    pub fn close(&self) {
        self.all.iter().flatten().for_each(|link| drop(link.stream.shutdown(Shutdown::Both)));
    }
}

fn cause(error: &io::Error) -> String {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    match error.kind() {
        WouldBlock | TimedOut => format!("it was silent for {} s", SILENCE.as_secs()),
        UnexpectedEof | ConnectionReset | BrokenPipe => "its connection closed".to_owned(),
        _ => error.to_string(),
    }
}
