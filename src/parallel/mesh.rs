//! Work that ranks do together, in *rounds*.
//!
//! However a rank's part of a round ends, it tells all the others so, and then reads on until they
//! have too. So no rank waits for one that has failed, and the next round starts in step.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rollflow_kernels::Tensor;
use rollflow_kernels::{Kernels, Peers, Transfer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::{Form, Frame, Note, RemoteError};
use super::links::{Health, Links};
use super::{Axis, Group, Topology};
use crate::error::{Computed, Error, Result, failed};
use crate::sync::lock;

pub struct Mesh {
    pub topology: Topology,
    pub rank: usize,
    links: Arc<Links>,
    inboxes: Vec<Mutex<Inbox>>,
    gpus: OnceLock<Peers>,
    timeout: Duration,
    has_voted: AtomicBool,
    is_dismissed: AtomicBool,
}

struct Inbox {
    frames: Receiver<Frame>,
    /// How the peer's round ended, if that came in place of what was waited for.
    early_end: Option<Option<RemoteError>>,
}

impl Mesh {
    pub(super) fn new(
        topology: Topology,
        rank: usize,
        streams: Vec<Option<std::net::TcpStream>>,
        timeout: Duration,
    ) -> Result<Self> {
        let (links, inboxes) = Links::open(topology, rank, streams)?;
        let inboxes = inboxes.into_iter().map(|frames| Inbox { frames, early_end: None }.into());
        Ok(Self {
            topology,
            rank,
            links,
            inboxes: inboxes.collect(),
            gpus: OnceLock::new(),
            timeout,
            has_voted: false.into(),
            is_dismissed: false.into(),
        })
    }

    pub fn health(&self) -> &Health {
        &self.links.health
    }

    /// `None` if it would be this rank alone.
    pub fn group(&self, axis: Axis) -> Option<Group<'_>> {
        Some(Group::new(self, axis)).filter(|group| group.rank.size > 1)
    }

    /// The others among the first `ranks`.
    pub fn peers(&self, ranks: usize) -> impl Iterator<Item = usize> + Clone {
        (0..ranks).filter(|&peer| peer != self.rank)
    }

    /// Runs this rank's part of a round among the first `ranks`, which fails if any part does.
    /// `work` must not panic.
    pub fn round<T>(&self, ranks: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.health().check()?;
        let outcome = work().map_err(|error| error.within(self.topology.rank_name(self.rank)));
        if let (true, Err(error)) = (self.has_voted.swap(false, Relaxed), &outcome) {
            let why = format!("the ranks disagree, after a commit failed on {error}");
            return Err(self.links.give_up(why));
        }
        let was_cut_short = self.peers(ranks).any(|peer| self.inbox(peer).early_end.is_some());
        let mut failure = outcome.as_ref().err().filter(|_| !was_cut_short).map(RemoteError::from);
        let end = Note::End(failure.clone());
        self.peers(ranks).try_for_each(|peer| self.links.send(peer, &end, &[], &[]))?;
        for peer in self.peers(ranks) {
            failure = failure.or(self.end_of(peer)?);
        }
        // A rank that fails to load hangs up at once, and its own words say more than that.
        failure.map_or(self.health().check().and(outcome), |failure| Err(failure.into_error()))
    }

    /// Returns when every rank has come this far, so either all go on or none does. A rank that
    /// fails after it leaves the engine lost.
    pub fn vote(&self) -> Result<()> {
        self.barrier().inspect(|()| self.has_voted.store(true, Relaxed))
    }

    fn barrier(&self) -> Result<()> {
        let nothing: Vec<_> =
            self.peers(self.topology.world_size()).map(|own| (own, &[][..])).collect();
        self.exchange(&nothing).map(drop)
    }

    /// From here on, tensors on a GPU can be exchanged.
    pub fn join_gpus(&self, kernels: &Kernels) -> Result<()> {
        let ranks = self.topology.world_size();
        let invitation = if self.rank == 0 {
            let own = Peers::invitation().computed()?;
            self.peers(ranks).try_for_each(|peer| self.send_bytes(peer, &own))?;
            own
        } else {
            self.receive_bytes(0)?
        };
        self.barrier()?;
        let health = self.health().clone();
        let is_lost = Box::new(move || health.check().err().map(|error| error.to_string()));
        let gpus = Peers::join(kernels, &invitation, [self.rank, ranks], self.timeout, is_lost)
            .computed()?;
        self.gpus.get_or_init(|| gpus);
        Ok(())
    }

    /// The one collective. Each named peer, which must name this rank too, gets its tensors and gives
    /// some back. Those on the host go over the link, and those on a GPU through NCCL.
    pub fn exchange(&self, parcels: &[(usize, &[Tensor])]) -> Result<Vec<Vec<Tensor>>> {
        let gpus = || self.gpus.get().ok_or_else(|| failed!("the GPUs have not been joined"));
        let (mut sends, mut receives, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        for &(peer, tensors) in parcels {
            let (mut on_host, mut on_gpu) = (Vec::new(), Vec::new());
            for (at, x) in tensors.iter().enumerate() {
                if !x.is_on_gpu() {
                    on_host.push(x);
                } else {
                    on_gpu.push((at, Form::of(x)));
                    sends.push((peer, gpus()?.packed(x).computed()?));
                }
            }
            self.links.send(peer, &Note::Parcel(on_gpu), &on_host, &[])?;
        }
        for &(peer, _) in parcels {
            let Frame { note: Note::Parcel(on_gpu), mut tensors, .. } = self.receive(peer)? else {
                return Err(self.out_of_step(peer));
            };
            for (at, form) in on_gpu {
                let dtype = form.dtype().map_err(|_| self.out_of_step(peer))?;
                let room = gpus()?.room(&form.shape, dtype).computed()?;
                tensors.insert(at, room.clone());
                receives.push((peer, room));
            }
            answers.push(tensors);
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.transfer(gpus()?, sends, receives)?;
        }
        Ok(answers)
    }

    /// A GPU would wait for ever on a rank that has failed. So two ranks queue their transfers
    /// exactly if each has told the other that it will.
    fn transfer(
        &self,
        gpus: &Peers,
        mut sends: Vec<Transfer>,
        mut receives: Vec<Transfer>,
    ) -> Result<()> {
        let peers: std::collections::BTreeSet<usize> =
            sends.iter().chain(&receives).map(|(peer, _)| *peer).collect();
        peers.iter().try_for_each(|&peer| self.links.send(peer, &Note::Ready, &[], &[]))?;
        let mut outcome = Ok(());
        for peer in peers {
            if let Err(error) = self.receive(peer) {
                sends.retain(|(own, _)| *own != peer);
                receives.retain(|(own, _)| *own != peer);
                outcome = Err(error);
            }
        }
        let queued = gpus.exchange(&sends, &receives).computed();
        queued.map_err(|error| self.links.lose(self.rank, &error.to_string())).and(outcome)
    }

    pub fn send_json(&self, peer: usize, what: &impl Serialize) -> Result<()> {
        let json = serde_json::to_value(what).map_err(|error| failed!("{error}"))?;
        self.links.send(peer, &Note::Json(json), &[], &[])
    }

    pub fn receive_json<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        self.parsed(peer, self.receive(peer)?)
    }

    /// What rank 0 says next, between rounds, or `None` if it shuts down. Its beats bound the wait.
    pub fn next_command<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        match self.next(0, Duration::MAX)? {
            Frame { note: Note::Farewell, .. } => {
                self.is_dismissed.store(true, Relaxed);
                Ok(None)
            }
            frame => self.parsed(0, frame).map(Some),
        }
    }

    fn parsed<T: DeserializeOwned>(&self, peer: usize, frame: Frame) -> Result<T> {
        let Note::Json(json) = frame.note else { return Err(self.out_of_step(peer)) };
        serde_json::from_value(json).map_err(|_| self.out_of_step(peer))
    }

    pub fn send_bytes(&self, peer: usize, bytes: &[u8]) -> Result<()> {
        self.links.send(peer, &Note::Bytes, &[], bytes)
    }

    pub fn receive_bytes(&self, peer: usize) -> Result<Vec<u8>> {
        match self.receive(peer)? {
            Frame { note: Note::Bytes, bytes, .. } => Ok(bytes),
            _ => Err(self.out_of_step(peer)),
        }
    }

    fn inbox(&self, peer: usize) -> MutexGuard<'_, Inbox> {
        lock(&self.inboxes[peer])
    }

    fn next(&self, peer: usize, timeout: Duration) -> Result<Frame> {
        self.inbox(peer).frames.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Disconnected => self.links.lose(peer, "it has shut down"),
            RecvTimeoutError::Timeout => {
                let seconds = timeout.as_secs_f64();
                self.links
                    .lose(peer, &format!("it did not answer within dist_timeout, {seconds} s"))
            }
        })
    }

    fn receive(&self, peer: usize) -> Result<Frame> {
        match self.next(peer, self.timeout)? {
            Frame { note: Note::End(failure), .. } => {
                self.inbox(peer).early_end = Some(failure);
                Err(failed!("{} left the round early", self.topology.rank_name(peer)))
            }
            frame => Ok(frame),
        }
    }

    fn end_of(&self, peer: usize) -> Result<Option<RemoteError>> {
        let mut end = self.inbox(peer).early_end.take();
        while end.is_none() {
            if let Note::End(failure) = self.next(peer, self.timeout)?.note {
                end = Some(failure);
            }
        }
        Ok(end.flatten())
    }

    fn out_of_step(&self, peer: usize) -> Error {
        self.links.lose(peer, "it is out of step, which is a fault in rollflow")
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        // Without a word, the first rank to leave would pass for lost, and cut the others' parting short.
        if self.rank == 0 || self.is_dismissed.load(Relaxed) {
            self.links.say_farewell();
        }
        self.links.close();
    }
}
