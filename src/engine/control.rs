//! Pausing, and what a trainer changes between rollouts: weights, adapters, the version, sleep.
//!
//! A change arrives with its tensors already checked and packed. It waits here until no request
//! that it would affect is running, and holds such requests back meanwhile. Then [`commit`] has the
//! executor apply it on every rank (`runner/update.rs`), whole or not at all, and counts up the
//! weight version. So no request ever meets two versions within a trajectory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::active::ActiveRequest;
use super::policy::{Activation, AdapterEdit};
use super::request::EngineRequest;
use super::scheduler::Scheduler;
use super::state::{EngineState, EngineStatus};
use crate::error::{Error, ErrorKind, Result, catch_panic, require, wrong_state};
use crate::executor::Executor;
use crate::logging::seconds_since;
use crate::pipelines::EXPERTS;
use crate::runner::{MemoryTag, ModelUpdate};
use crate::weights::StagedWeights;

const MAX_PENDING: usize = 64;
const MAX_VERSION_BYTES: usize = 256;

/// Weights and adapters may come with a weight version. Without one, the version counts up.
pub enum Change {
    Weights(StagedWeights, Option<String>),
    Adapters(AdapterEdit, Option<String>),
    Version(String),
    /// No tags mean all. With `discards`, weights that a trainer has sent are not kept.
    Sleep {
        tags: Vec<MemoryTag>,
        discards: bool,
    },
    Wake(Vec<MemoryTag>),
}

/// What a change does with the requests in flight. Paused requests always start again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InFlight {
    /// Running requests finish first. Before a sleep, waiting ones do too.
    Finish,
    Abort,
    /// They start again afterwards.
    Restart,
}

/// What a pause does with running requests. New ones always wait.
#[derive(Clone, Copy, Default, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    /// They end with an error, as do those that were waiting.
    #[default]
    Abort,
    /// Their work is freed, and they start again later.
    Retract,
    /// They stay as they are.
    InPlace,
}

pub struct PendingChange {
    pub change: Change,
    pub in_flight: InFlight,
    pub arrival: Instant,
    /// How long it may wait for running requests.
    pub timeout: Duration,
    pub reply: Box<dyn FnOnce(Result<EngineStatus>) + Send>,
}

impl PendingChange {
    fn is_sleep(&self) -> bool {
        matches!(self.change, Change::Sleep { .. })
    }

    fn adapter_edit(&self) -> Option<&AdapterEdit> {
        if let Change::Adapters(edit, _) = &self.change { Some(edit) } else { None }
    }

    /// Whether the two leave the same adapters loaded and active, in either order.
    fn commutes_with(&self, other: &Self) -> bool {
        let Some((edit, other)) = self.adapter_edit().zip(other.adapter_edit()) else {
            return false;
        };
        let depends_on = |edit: &AdapterEdit, other: &AdapterEdit| match &edit.activation {
            Activation::Unchanged => false,
            Activation::Only(chosen) => {
                other.changes_activation() || chosen.iter().any(|lora| other.touches(&lora.name))
            }
            Activation::Again(_) => true,
        };
        !edit.names().any(|name| other.touches(name))
            && !depends_on(edit, other)
            && !depends_on(other, edit)
    }
}

type Requests = Scheduler<ActiveRequest>;

pub struct Control {
    pub is_paused: bool,
    pending: VecDeque<PendingChange>,
    status: EngineStatus,
}

impl Control {
    pub fn new(status: EngineStatus) -> Self {
        Self { is_paused: false, pending: VecDeque::new(), status }
    }

    pub fn pause(&mut self, mode: PauseMode, requests: &mut Requests) {
        self.is_paused = true;
        match mode {
            PauseMode::Abort => requests.abort_all("the request was aborted by a pause"),
            PauseMode::Retract => requests.retract(|_| true),
            PauseMode::InPlace => {}
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_falling_asleep(&self) -> bool {
        self.pending.iter().any(PendingChange::is_sleep)
    }

    /// Whether nothing can run until another call arrives.
    pub fn is_stalled(&self) -> bool {
        self.is_paused || self.status.why_not_ready.is_some()
    }

    /// A sleep lets the accepted requests finish, so the changes behind it hold none back.
    fn ahead_of_sleep(&self) -> impl Iterator<Item = &PendingChange> {
        self.pending.iter().take_while(|pending| !pending.is_sleep())
    }

    pub fn holds_all_requests(&self) -> bool {
        self.is_stalled() || self.ahead_of_sleep().any(|pending| pending.adapter_edit().is_none())
    }

    /// Whether a pending change to adapters would alter what this request runs with.
    pub fn holds(&self, request: &EngineRequest) -> bool {
        self.ahead_of_sleep().filter_map(PendingChange::adapter_edit).any(|edit| {
            request.loras().into_iter().any(|wanted| {
                let mut loras = wanted.unwrap_or(&self.status.active).iter();
                (wanted.is_none() && edit.changes_activation())
                    || loras.any(|lora| edit.touches(&lora.name))
            })
        })
    }

    /// Changes are made in order, unless the order cannot matter.
    pub fn submit(&mut self, next: PendingChange, state: &mut EngineState, queue: &mut Requests) {
        if self.pending.len() == MAX_PENDING {
            return (next.reply)(Err(Error::new(ErrorKind::Busy, "too many changes are waiting")));
        }
        let may_overtake = self.pending.iter().all(|earlier| next.commutes_with(earlier));
        // One that aborts or retracts requests does so now, which also frees the changes before it.
        let is_ready = (may_overtake || next.in_flight != InFlight::Finish)
            && self.make_way(&next, state, queue).unwrap_or(false);
        if may_overtake && is_ready {
            self.pending.push_front(next);
        } else {
            self.pending.push_back(next);
        }
        self.commit_ready(state, queue);
    }

    /// Commits every change whose turn has come, and fails those that have waited too long.
    pub fn commit_ready(&mut self, state: &mut EngineState, requests: &mut Requests) {
        while let Some(next) = self.pending.pop_front() {
            let outcome = match self.make_way(&next, state, requests) {
                Ok(false) if next.arrival.elapsed() < next.timeout => {
                    return self.pending.push_front(next);
                }
                Ok(false) => Err(wrong_state!(
                    "nothing was changed: requests were still under way after weight_update_timeout, {} s; \
                     pause them, or pass abort_all_requests",
                    next.timeout.as_secs_f64()
                )),
                Ok(true) => catch_panic(|| commit(state, next.change)),
                Err(error) => Err(error),
            };
            self.status = state.status();
            (next.reply)(outcome.map(|()| self.status.clone()));
        }
    }

    /// Aborts or retracts requests as the change asks, and returns whether it can be made now.
    fn make_way(
        &self,
        next: &PendingChange,
        state: &EngineState,
        requests: &mut Requests,
    ) -> Result<bool> {
        // A change that is bound to fail must not end any request.
        check(state, &next.change)?;
        requests.drop_cancelled();
        let cause = if next.is_sleep() { "a sleep" } else { "an update" };
        match next.in_flight {
            // An engine that runs requests is awake, and one that sleeps runs none.
            _ if matches!(next.change, Change::Wake(_)) => return Ok(true),
            InFlight::Abort => requests.abort_all(&format!("the request was aborted by {cause}")),
            InFlight::Finish if !self.is_paused => {}
            InFlight::Finish | InFlight::Restart => requests.retract(|_| true),
        }
        if let Some(edit) = next.adapter_edit() {
            let mut in_use = requests.running().flat_map(|active| &active.adapters);
            return Ok(!in_use.any(|name| edit.touches(name)));
        }
        let drains_queue = next.is_sleep() && next.in_flight == InFlight::Finish;
        let more_will_start = requests.has_waiting() && !self.is_stalled();
        let is_busy = requests.has_running() || (drains_queue && more_will_start);
        Ok(!is_busy)
    }
}

/// Refuses what can be refused without trying.
fn check(state: &EngineState, change: &Change) -> Result<()> {
    let weights = &state.runner().weights;
    let version = match change {
        Change::Weights(staged, version) => {
            weights
                .adapters
                .read()
                .iter()
                .try_for_each(|adapter| adapter.check_survives(staged))?;
            version.as_ref()
        }
        Change::Adapters(edit, version) => {
            edit.add.iter().try_for_each(|adapter| adapter.check_base(&weights.base))?;
            state.policies.active_after(&weights.adapters, edit)?;
            version.as_ref()
        }
        Change::Version(version) => Some(version),
        Change::Sleep { .. } | Change::Wake(_) => None,
    };
    let fits = version.is_none_or(|version| (1..=MAX_VERSION_BYTES).contains(&version.len()));
    require!(fits, "a weight version has 1 to {MAX_VERSION_BYTES} bytes");
    Ok(())
}

/// Makes a change now, and logs it. No request that it affects may be running.
pub fn commit(state: &mut EngineState, change: Change) -> Result<()> {
    check(state, &change)?;
    if matches!(change, Change::Wake(_)) && state.runner().asleep.is_empty() {
        return Ok(());
    }
    let start = Instant::now();
    let (event, names) = describe(state, &change);
    let subject = (!names.is_empty()).then(|| names.join(","));
    let outcome = apply(state, change);
    let weight_version = state.policies.latest_version();
    let seconds = seconds_since(start);
    match &outcome {
        Ok(()) => tracing::info!(subject, weight_version, seconds, "{event}"),
        Err(error) => tracing::warn!(subject, %error, "{event} failed"),
    }
    outcome
}

fn apply(state: &mut EngineState, change: Change) -> Result<()> {
    match change {
        Change::Weights(staged, version) => {
            let components = staged.components(&state.runner().weights.catalog);
            let outdates_caches = components.into_iter().any(|name| !EXPERTS.contains(&name));
            Executor::apply(&mut state.executor, ModelUpdate::Weights(staged))?;
            state.policies.commit_base(version);
            if outdates_caches {
                state.clear_caches();
            }
        }
        Change::Adapters(edit, version) => {
            let active = state.policies.active_after(&state.runner().weights.adapters, &edit)?;
            let added = edit.add.iter().map(|adapter| adapter.metadata.name.clone()).collect();
            let update = ModelUpdate::Adapters { add: edit.add, remove: edit.remove.clone() };
            Executor::apply(&mut state.executor, update)?;
            state.policies.commit_adapters(version, added, edit.remove.as_deref(), active);
        }
        Change::Version(version) => state.policies.commit_base(Some(version)),
        Change::Sleep { tags, discards } => {
            // First, so that the sleep gives their memory back too. They never change a result.
            state.clear_caches();
            Executor::apply(&mut state.executor, ModelUpdate::Sleep { tags, discards })?;
        }
        Change::Wake(tags) => Executor::apply(&mut state.executor, ModelUpdate::Wake(tags))?,
    }
    Ok(())
}

/// What the log calls a change, and the components, adapters or tags that it is about.
fn describe<'a>(state: &EngineState, change: &'a Change) -> (&'static str, Vec<&'a str>) {
    let names = |tags: &[MemoryTag]| {
        let tags = if tags.is_empty() { &MemoryTag::ALL } else { tags };
        tags.iter().map(|tag| tag.name()).collect()
    };
    let catalog = &state.runner().weights.catalog;
    match change {
        Change::Weights(staged, _) => ("weight commit", staged.components(catalog)),
        Change::Adapters(edit, _) => ("adapter commit", edit.names().collect()),
        Change::Version(_) => ("version change", Vec::new()),
        Change::Sleep { tags, .. } => ("sleep", names(tags)),
        Change::Wake(tags) => ("wake", names(tags)),
    }
}
