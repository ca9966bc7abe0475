//! The engine's loop, which alone touches its state: admit requests, run one batch, reply to those
//! that have finished, and commit the changes whose turn has come.

use std::sync::Arc;

use super::active::{ActiveRequest, Caller};
use super::control::{Control, PendingChange};
use super::diffusion::{self, Forward, MemoryPlan};
use super::request::{self, EngineRequest, RunningRequest};
use super::scheduler::{Demand, Scheduler};
use super::state::EngineState;
use crate::error::{Result, catch_panic, wrong_state};
use crate::memory::{DeviceBudget, Limits, MemoryPool, Purpose};

pub struct EngineCore {
    pub state: EngineState,
    pub scheduler: Scheduler<ActiveRequest>,
    pub control: Control,
    pub memory: Arc<MemoryPool>,
    limits: Limits,
}

impl EngineCore {
    pub fn new(
        state: EngineState,
        limits: Limits,
        memory: Arc<MemoryPool>,
        max_running: usize,
    ) -> Self {
        let scheduler = Scheduler::new(memory.clone(), max_running);
        Self { control: Control::new(state.status()), state, scheduler, memory, limits }
    }

    /// Queues a request, or tells its caller why it cannot run.
    pub fn add_request(&mut self, request: EngineRequest, caller: Caller) {
        let plan = match catch_panic(|| self.plan(&request, &caller)) {
            Ok(plan) => plan,
            Err(error) => return caller.reply(Err(error)),
        };
        let demand = Demand {
            reservation: caller.memory.running.clone(),
            bytes: plan.bytes,
            priority: request.fields().iter().find_map(|fields| fields.priority).unwrap_or(0),
            short_size: request.short_size(),
            resumes: request.resumes(),
        };
        let active = ActiveRequest { request, plan, running: None, adapters: Vec::new(), caller };
        self.scheduler.add(active, demand);
    }

    fn plan(&self, request: &EngineRequest, caller: &Caller) -> Result<MemoryPlan> {
        let runner = self.state.runner();
        runner.check_ready()?;
        if self.control.is_falling_asleep() {
            return Err(wrong_state!("the engine is falling asleep; wake it first"));
        }
        let input = &caller.memory.input;
        input.resize(Purpose::Input, request.input_bytes().max(input.bytes()))?;
        let usage = self.memory.usage();
        let reclaimable = (usage.running + usage.replies) as f64;
        let budget = DeviceBudget { limits: self.limits, reclaimable, ..runner.budget() };
        let plan = request.plan(&runner.model, budget)?;
        self.memory.check(plan.bytes)?;
        // A pending change may bring the adapter. The adapters are looked up again at the start.
        if !self.control.has_pending() {
            request.loras().into_iter().try_for_each(|lora| self.state.policy(lora).map(drop))?;
        }
        Ok(plan)
    }

    /// Starts the waiting requests that there is room for.
    pub fn admit(&mut self) {
        if self.control.holds_all_requests() {
            return;
        }
        for active in self.scheduler.admit(|active| self.control.holds(&active.request)) {
            let loras = active.request.loras().into_iter();
            let loras = loras.flat_map(|lora| lora.unwrap_or(&self.state.policies.active));
            active.adapters = loras.map(|lora| lora.name.clone()).collect();
            let handle = &active.caller.registration.handle;
            handle.set_running(true);
            active.running =
                Some(active.request.start(active.plan, &self.state, &handle.cancelled));
        }
    }

    /// Runs one batch, and returns its size.
    pub fn step(&mut self) -> usize {
        self.step_with(&diffusion::forward)
    }

    /// Tests give another `forward`, to fail or to abort in the middle of a batch.
    pub fn step_with(&mut self, forward: Forward) -> usize {
        self.scheduler.drop_cancelled();
        let mut size = 0;
        if !self.control.is_paused {
            self.admit();
            let running = self.scheduler.running_mut().flat_map(|active| &mut active.running);
            size = request::run_batch(&self.state, running, forward);
            self.scheduler.retract(RunningRequest::must_restart);
            self.reply_to_finished();
        }
        self.control.commit_ready(&mut self.state, &mut self.scheduler);
        size
    }

    fn reply_to_finished(&mut self) {
        let has_result = |running: &mut RunningRequest| running.result().is_some();
        let finished = |active: &mut ActiveRequest| active.running.as_mut().is_some_and(has_result);
        for mut active in self.scheduler.remove(finished) {
            if let Some(result) = active.running.as_mut().and_then(|run| run.result().take()) {
                active.finish(result);
            }
        }
    }

    pub fn change(&mut self, change: PendingChange) {
        self.control.submit(change, &mut self.state, &mut self.scheduler);
    }

    /// Clears the caches, unless there is work to do.
    pub fn flush(&self) -> bool {
        let is_idle = self.control.is_stalled() || self.is_empty();
        if is_idle {
            self.state.clear_caches();
        }
        is_idle
    }

    /// Whether the next step has a batch to run.
    pub fn has_work(&self) -> bool {
        self.scheduler.has_running() && !self.control.is_paused
    }

    pub fn is_empty(&self) -> bool {
        !self.scheduler.has_running() && !self.scheduler.has_waiting()
    }
}
