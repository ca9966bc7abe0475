//! The life of a rank other than the first.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::children::{Children, News};
use super::duty::Order;
use super::{Crew, Phase};
use crate::checkpoint::Checkpoint;
use crate::engine::{Blueprint, Hardware};
use crate::error::{Error, Result, invalid};
use crate::logging;
use crate::options::{Device, EngineOptions};
use crate::parallel::{Health, ParallelConfig, RemoteError, Rendezvous};
use crate::pipelines::Selection;
use crate::progress::SILENT;

/// How long a rank of a lost engine may take to leave by itself.
const LINGERING: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Ticket {
    meeting: Rendezvous,
    options: EngineOptions,
    random_files: Option<String>,
    logging: logging::Settings,
}

impl Ticket {
    pub(super) fn new(parent: &Blueprint, meeting: &Rendezvous, rank: usize) -> Self {
        let (options, checkpoint) = (parent.options, &parent.checkpoint);
        let gpu = options.device.ordinal() + rank % meeting.topology.ranks_per_node();
        // Only these options bear on a worker. Rank 0 limits adapters and sizes the KV cache.
        let options = EngineOptions {
            parallel: ParallelConfig { rank, ..options.parallel.with_topology(meeting.topology) },
            revision: checkpoint.commit().map(str::to_owned),
            device: if parent.hardware.kernels.is_gpu() { Device::Cuda(gpu) } else { Device::Cpu },
            threads: options.threads,
            dtype: options.dtype,
            kernels: options.kernels,
            offload: options.offload,
            cuda_graphs: options.cuda_graphs,
            ignores_calibration: true,
            max_loaded_loras: usize::MAX,
            sleep_to: options.sleep_to,
            state_dir: options.state_dir.clone(),
            ..EngineOptions::new(checkpoint.name())
        };
        Self {
            meeting: meeting.clone(),
            options,
            random_files: checkpoint.random_files().map(ToString::to_string),
            logging: logging::settings(),
        }
    }

    fn blueprint(&self) -> Result<Blueprint<'_>> {
        let options = &self.options;
        let checkpoint = match &self.random_files {
            Some(files) => Checkpoint::random(&options.model, files, SILENT),
            None => Checkpoint::open(&options.model, options.revision.as_deref(), SILENT),
        };
        let denoisers = Selection::Needed { text_encoders: false, vae: false };
        Blueprint::of(checkpoint?, Hardware::for_rank(options)?, options, &denoisers)
    }

    fn serve(&self) -> Result<()> {
        logging::configure(self.logging);
        let opened = self.blueprint().and_then(|own| Ok((own.terms()?, own)));
        let terms = opened.as_ref().map(|(terms, _)| terms.clone()).map_err(RemoteError::from);
        let mesh = Arc::new(self.meeting.join(self.options.parallel.rank, terms)?);
        leave_when_lost(mesh.health().clone())?;
        let crew = Crew { mesh: mesh.clone(), _children: Children::default() };
        let (mut engine, _) = opened?.1.load_in(crew)?;
        report(Ok(Phase::Serving));
        engine.runner.clone().run(|| {
            while let Some(order) = mesh.next_command::<Order>()? {
                // Rank 0 has heard of any failure, and tells the caller.
                order.carry_out(&mut engine, &mesh).ok();
            }
            Ok(())
        })
    }
}

/// Serves as the rank that `ticket` names, until rank 0 shuts down. Returns whether all went well.
pub fn follow(ticket: &[u8]) -> bool {
    let ticket = serde_json::from_slice::<Ticket>(ticket).map_err(|error| {
        invalid!("a rank is started only by an engine of the same version: {error}")
    });
    let outcome = ticket.and_then(|ticket| ticket.serve());
    report(outcome.as_ref().map(|()| Phase::Dismissed).map_err(RemoteError::from));
    outcome.is_ok()
}

fn report(news: News) {
    // A parent that has gone needs no news.
    writeln!(std::io::stdout(), "{}", serde_json::json!(news)).ok();
}

/// It may be deep in a kernel, or waiting for a GPU that waits for the lost rank.
fn leave_when_lost(health: Health) -> Result<()> {
    let watch = move || {
        let error = loop {
            match health.check() {
                Ok(()) => std::thread::sleep(LINGERING / 10),
                Err(error) => break error,
            }
        };
        std::thread::sleep(LINGERING);
        report(Err((&error).into()));
        // SAFETY: it takes no pointer, and runs no exit handler beside the engine's threads.
        unsafe { libc::_exit(1) }
    };
    let started = std::thread::Builder::new().spawn(watch);
    started.map(drop).map_err(Error::no_threads)
}
