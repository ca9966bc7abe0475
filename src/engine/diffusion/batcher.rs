//! Continuous batching. A request is a coroutine that stops whenever it needs the denoiser; each
//! tick resumes those that have their answers, then runs one batch drawn fairly from all of them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rollflow_kernels::Tensor;

use super::budget::Batching;
use super::denoiser::Evaluation;
use super::task::Task;
use crate::engine::work::contained;
use crate::engine::{Engine, Outcome};
use crate::error::Result;
use crate::interrupt::{BatchMember, CancelFlag, Interrupt};
use crate::progress::Report;

/// How long a request may encode or decode before the others get a turn.
const SLICE: Duration = Duration::from_millis(20);

/// Where a request leaves its evaluations and finds their velocities.
pub struct Desk {
    wanted: RefCell<VecDeque<Evaluation>>,
    answers: RefCell<Vec<Tensor>>,
    resumed: Cell<Instant>,
}

impl Desk {
    pub async fn evaluate(&self, evaluations: Vec<Evaluation>) -> Vec<Tensor> {
        self.wanted.replace(evaluations.into());
        suspend().await;
        self.answers.take()
    }

    /// Lets other requests run, and aborts land, if this one has had its slice.
    pub async fn give_way(&self) {
        if self.resumed.get().elapsed() > SLICE {
            suspend().await;
        }
    }
}

async fn suspend() {
    let mut is_back = false;
    poll_fn(
        |_| if std::mem::replace(&mut is_back, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

/// A request under way. Dropping it frees all that it holds.
pub struct Running<'a> {
    coroutine: Pin<Box<dyn Future<Output = Result<Outcome>> + 'a>>,
    desk: Rc<Desk>,
    batching: Batching,
    last_served: Instant,
    cancelled: CancelFlag,
    /// Its coroutine was interrupted while it encoded or decoded, and cannot go on.
    pub is_broken_off: bool,
    pub result: Option<Result<Outcome>>,
}

impl<'a> Running<'a> {
    pub fn start(
        engine: impl Deref<Target = Engine> + 'a,
        task: Rc<Task<'a>>,
        report: Report<'a>,
        cancelled: CancelFlag,
    ) -> Self {
        let now = Instant::now();
        let desk =
            Rc::new(Desk { wanted: <_>::default(), answers: <_>::default(), resumed: now.into() });
        let (mut batching, own_desk) = (task.recipe.batching, desk.clone());
        batching.size *= engine.topology().cfg_size;
        // Now, and not at the first poll, by when the active adapters may be others.
        let policy = engine.choose(task.fields().lora.as_deref());
        let coroutine = Box::pin(async move { task.run(&engine, policy, &own_desk, report).await });
        Self {
            coroutine,
            desk,
            batching,
            last_served: now,
            cancelled,
            is_broken_off: false,
            result: None,
        }
    }

    fn wanted(&self) -> usize {
        if self.result.is_some() { 0 } else { self.desk.wanted.borrow().len() }
    }

    fn member(&self, evaluations: usize) -> BatchMember {
        BatchMember {
            cancelled: self.cancelled.clone(),
            cost: evaluations as f64 * self.batching.evaluation_bytes,
        }
    }

    fn resume(&mut self, interrupt: &Interrupt) {
        self.desk.resumed.set(Instant::now());
        let context = &mut Context::from_waker(Waker::noop());
        let polled = interrupt.run_batch(vec![self.member(1)], || {
            contained(|| match self.coroutine.as_mut().poll(context) {
                Poll::Ready(outcome) => outcome.map(Some),
                Poll::Pending => Ok(None),
            })
        });
        self.is_broken_off = polled.is_none();
        self.result = polled.and_then(Result::transpose);
    }

    /// Takes about `share` of a batch, in even parts so that a step's last is not a wasteful one.
    fn take(&mut self, share: f64) -> Vec<Evaluation> {
        let most = ((share * self.batching.size as f64) as usize).max(1);
        let count = self.wanted().div_ceil(self.wanted().div_ceil(most));
        self.last_served = Instant::now();
        self.desk.wanted.borrow_mut().drain(..count).collect()
    }

    fn answer(&mut self, velocities: Result<Vec<Tensor>>) {
        match velocities {
            Ok(velocities) => self.desk.answers.borrow_mut().extend(velocities),
            Err(error) => self.result = Some(Err(error)),
        }
    }
}

/// Takes evaluations and a number of lanes, and returns velocities.
pub type Evaluate<'a> = &'a dyn Fn(&[Evaluation], usize) -> Result<Vec<Tensor>>;

/// Returns the size of the batch that it ran.
pub fn tick(mut requests: Vec<&mut Running>, evaluate: Evaluate, interrupt: &Interrupt) -> usize {
    for request in &mut requests {
        if request.result.is_none() && request.wanted() == 0 {
            request.resume(interrupt);
        }
    }
    requests.retain(|request| request.wanted() > 0);
    requests.sort_by_key(|request| request.last_served);

    let (mut batch, mut parts, mut room) = (Vec::new(), Vec::new(), 1.0);
    let sharers = (1..=requests.len()).rev();
    for (request, sharers) in requests.into_iter().zip(sharers) {
        if room <= 0.0 {
            break;
        }
        let first = batch.len();
        batch.extend(request.take(room / sharers as f64));
        room -= (batch.len() - first) as f64 / request.batching.size as f64;
        parts.push((request, first..batch.len()));
    }
    let Some(lanes) = parts.iter().map(|(request, _)| request.batching.lanes).min() else {
        return 0;
    };
    let members = parts.iter().map(|(request, rows)| request.member(rows.len()));
    let Some(outcome) =
        interrupt.run_batch(members.collect(), || contained(|| evaluate(&batch, lanes)))
    else {
        for (request, rows) in parts {
            let mut wanted = request.desk.wanted.borrow_mut();
            batch[rows].iter().rev().for_each(|evaluation| wanted.push_front(evaluation.clone()));
        }
        return 0;
    };
    match outcome {
        Ok(velocities) => {
            parts
                .into_iter()
                .for_each(|(request, own)| request.answer(Ok(velocities[own].to_vec())));
        }
        Err(error) if parts.len() == 1 => parts[0].0.answer(Err(error)),
        // Each again by itself, which changes no bit, so that only the one at fault fails.
        Err(_) => {
            for (request, own) in parts {
                request.answer(contained(|| evaluate(&batch[own], lanes)));
            }
        }
    }
    batch.len()
}
