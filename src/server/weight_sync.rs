//! Buckets of weights that become visible together, or not at all.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::task::AbortHandle;

use crate::error::{Result, wrong_state};
use crate::sync::lock;
use crate::weights::StagedWeights;

#[derive(Clone, Default)]
pub struct Update {
    pub staged: StagedWeights,
    pub version: Option<String>,
    pub aborts: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    Open(Open),
    /// Kept until the sender has heard why, so that its later buckets are not taken for whole updates.
    Failed(&'static str),
}

struct Open {
    number: u64,
    update: Update,
    /// Buckets that are arriving or being staged.
    buckets: usize,
    is_ending: bool,
    timer: Option<Timer>,
}

struct Timer(AbortHandle);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct WeightSync {
    /// With the number of the last one that began.
    state: Mutex<(State, u64)>,
    patience: Duration,
}

/// A bucket on its way into a transaction, which fails if this is dropped before it arrives.
pub struct Ticket {
    owner: Arc<WeightSync>,
    number: u64,
    has_arrived: bool,
}

/// A transaction that is being committed. Unless it is then closed, it can be ended again.
pub struct Ending {
    owner: Arc<WeightSync>,
    number: u64,
}

fn dropped(why: &str) -> crate::Error {
    wrong_state!(
        "the update was dropped because {why}, and the old weights serve; call /begin_weight_update again, or /abort_weight_update"
    )
}

impl WeightSync {
    pub fn new(patience: Duration) -> Self {
        Self { state: Mutex::default(), patience }
    }

    fn lock(&self) -> MutexGuard<'_, (State, u64)> {
        lock(&self.state)
    }

    /// Does nothing if that transaction is over. `work` may return the next state.
    fn within(&self, number: u64, work: impl FnOnce(&mut Open) -> Option<State>) -> bool {
        let state = &mut self.lock().0;
        let State::Open(open) = state else { return false };
        let is_ours = open.number == number;
        if is_ours && let Some(next) = work(open) {
            *state = next;
        }
        is_ours
    }

    /// The clock runs while nothing is arriving.
    fn wind(self: &Arc<Self>, open: &mut Open) {
        let (owner, number) = (self.clone(), open.number);
        let expire = async move {
            tokio::time::sleep(owner.patience).await;
            let why = "nothing came for weight_update_timeout";
            owner.within(number, |open| {
                (open.buckets == 0 && !open.is_ending).then_some(State::Failed(why))
            });
        };
        open.timer = Some(Timer(tokio::spawn(expire).abort_handle()));
    }

    pub fn begin(self: &Arc<Self>, update: Update) -> Result<()> {
        let (state, number) = &mut *self.lock();
        if matches!(state, State::Open(_)) {
            return Err(wrong_state!("an update is already open; end it or abort it first"));
        }
        *number += 1;
        let mut open = Open { number: *number, update, buckets: 0, is_ending: false, timer: None };
        self.wind(&mut open);
        *state = State::Open(open);
        Ok(())
    }

    /// `None` if there is no transaction, and the bucket is an update by itself.
    pub fn admit(self: &Arc<Self>) -> Result<Option<Ticket>> {
        match &mut self.lock().0 {
            State::Closed => Ok(None),
            State::Failed(why) => Err(dropped(why)),
            State::Open(Open { is_ending: true, .. }) => Err(wrong_state!("the update is ending")),
            State::Open(open) => {
                open.buckets += 1;
                Ok(Some(Ticket { owner: self.clone(), number: open.number, has_arrived: false }))
            }
        }
    }

    pub fn end(self: &Arc<Self>) -> Result<(Update, Ending)> {
        let state = &mut self.lock().0;
        match state {
            State::Closed => {
                Err(wrong_state!("no update is open; call /begin_weight_update first"))
            }
            &mut State::Failed(why) => {
                *state = State::Closed;
                Err(dropped(why))
            }
            State::Open(Open { is_ending: true, .. }) => Err(wrong_state!("the update is ending")),
            State::Open(Open { buckets: 1.., .. }) => {
                Err(wrong_state!("a bucket is still arriving"))
            }
            State::Open(open) => {
                open.is_ending = true;
                Ok((open.update.clone(), Ending { owner: self.clone(), number: open.number }))
            }
        }
    }

    pub fn abort(&self) -> Result<()> {
        let state = &mut self.lock().0;
        if matches!(state, State::Open(Open { is_ending: true, .. })) {
            return Err(wrong_state!("the update is ending, and it is too late to abort it"));
        }
        *state = State::Closed;
        Ok(())
    }
}

impl Update {
    pub fn extend(&mut self, later: Self) {
        self.staged.extend(later.staged);
        self.version = later.version.or(self.version.take());
        self.aborts |= later.aborts;
    }
}

impl Ticket {
    pub fn deliver(mut self, bucket: Update) -> Result<()> {
        self.has_arrived = true;
        let is_open = self.owner.within(self.number, |open| {
            open.update.extend(bucket);
            open.buckets -= 1;
            self.owner.wind(open);
            None
        });
        if is_open { Ok(()) } else { Err(dropped("it was aborted, or another bucket failed")) }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.has_arrived {
            self.owner.within(self.number, |_| Some(State::Failed("one of its buckets failed")));
        }
    }
}

impl Ending {
    pub fn close(self) {
        self.owner.within(self.number, |_| Some(State::Closed));
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.owner.within(self.number, |open| {
            open.is_ending = false;
            self.owner.wind(open);
            None
        });
    }
}
