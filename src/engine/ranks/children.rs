//! A node's ranks as child processes. Each reads a ticket on its standard input, where other users
//! cannot see the key, and answers with news on its standard output.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::follower::Ticket;
use crate::engine::Blueprint;
use crate::error::{Error, ErrorKind, Result};
use crate::options::EngineOptions;
use crate::parallel::{RemoteError, Rendezvous};
use crate::progress::SILENT;
use crate::sync::lock;

/// How long children that have loaded get to free their GPUs before they are killed.
const PARTING: Duration = Duration::from_secs(5);

static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Children will be this very program, rather than the `rollflow` on the path.
pub fn run_as_command() {
    std::env::current_exe().into_iter().for_each(|own| drop(PROGRAM.set(own)));
}

/// How far a rank has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    Starting,
    Serving,
    /// Rank 0 has shut down.
    Dismissed,
}

pub type News = Result<Phase, RemoteError>;

#[derive(Default)]
pub struct Children {
    processes: Vec<Child>,
    heard: Arc<Mutex<Heard>>,
}

#[derive(Default)]
struct Heard {
    phases: Vec<Phase>,
    first_failure: Option<RemoteError>,
}

impl Children {
    pub fn start(blueprint: &Blueprint, meeting: &Rendezvous, ranks: Range<usize>) -> Result<Self> {
        let (mut children, program) = (Self::default(), PROGRAM.get_or_init(|| "rollflow".into()));
        for rank in ranks {
            let ticket = Ticket::new(blueprint, meeting, rank);
            let started =
                children.add(Command::new(program), &ticket, meeting.topology.rank_name(rank));
            started.map_err(|error| Error::io("start a rank with", program, &error))?;
        }
        Ok(children)
    }

    fn add(&mut self, mut command: Command, ticket: &Ticket, name: String) -> std::io::Result<()> {
        command.args(["rank", &std::process::id().to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (pipes, place) = (child.stdin.take().zip(child.stdout.take()), self.processes.len());
        self.processes.push(child);
        lock(&self.heard).phases.push(Phase::Starting);
        let ((mut input, output), heard) =
            (pipes.ok_or(std::io::ErrorKind::BrokenPipe)?, self.heard.clone());
        std::thread::Builder::new().spawn(move || listen(output, &heard, place, &name))?;
        input.write_all(&serde_json::to_vec(ticket)?)
    }

    /// That of the slowest, unless one has been dismissed.
    fn phase(&self) -> Result<Phase> {
        let Heard { phases, first_failure } = &*lock(&self.heard);
        match first_failure {
            _ if phases.contains(&Phase::Dismissed) => Ok(Phase::Dismissed),
            Some(failure) => Err(failure.clone().into_error()),
            None => Ok(phases.iter().copied().min().unwrap_or(Phase::Serving)),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.phase().map(drop)
    }
}

fn listen(output: ChildStdout, heard: &Mutex<Heard>, place: usize, name: &str) {
    for line in BufReader::new(output).split(b'\n').map_while(std::io::Result::ok) {
        match serde_json::from_slice::<News>(&line) {
            Ok(Ok(phase)) => lock(heard).phases[place] = phase,
            Ok(Err(failure)) => drop(lock(heard).first_failure.get_or_insert(failure)),
            // NCCL's log.
            Err(_) => drop(std::io::stderr().write_all(&[&line[..], b"\n"].concat())),
        }
    }
    let ended = Error::new(ErrorKind::Unavailable, format!("{name} is lost: its process ended"));
    lock(heard).first_failure.get_or_insert((&ended).into());
}

impl Drop for Children {
    fn drop(&mut self) {
        let (start, has_loaded) = (Instant::now(), !matches!(self.phase(), Ok(Phase::Starting)));
        for child in &mut self.processes {
            while has_loaded && matches!(child.try_wait(), Ok(None)) && start.elapsed() < PARTING {
                std::thread::sleep(Duration::from_millis(2));
            }
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// A node other than the first, all of whose ranks are children.
pub struct Node(Children);

impl Node {
    pub fn start(options: &EngineOptions) -> Result<Self> {
        let parallel = &options.parallel;
        let blueprint = Blueprint::open(options, options.selection(false, false), SILENT)?;
        Children::start(
            &blueprint,
            &parallel.rendezvous()?,
            parallel.topology.ranks_on_node(parallel.node()),
        )
        .map(Self)
    }

    pub fn phase(&self) -> Result<Phase> {
        self.0.phase()
    }
}
