use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::*;
use crate::engine::lifecycle::tests::{adapter, engine, put, scaled};
use crate::engine::{Change, Extras, Previews};
use crate::rollout::{Request, Trajectory};

static ENGINE: LazyLock<Arc<Engine>> = LazyLock::new(|| engine().into());

type Ticket = oneshot::Receiver<Result<Outcome>>;

fn request(changes: Value) -> Request {
    let mut fields = json!({"prompts": ["a red circle"], "width": 16, "height": 16, "steps": 4, "seed": 1, "sde": {}});
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Request::from_json(&fields.to_string()).unwrap()
}

fn send_with(queue: &mut Queue, changes: Value, extras: Extras) -> Ticket {
    let (reply, ticket) = oneshot::channel();
    let place = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
    queue.accept(Order::Rollout(Cow::Owned(request(changes)), extras), Caller { reply, place });
    ticket
}

fn send(queue: &mut Queue, changes: Value) -> Ticket {
    send_with(queue, changes, Extras::default())
}

fn queue() -> Queue {
    Queue::new(ENGINE.clone(), Limits::NONE, 64)
}

/// Returns the sizes of the batches that it took.
fn drain(queue: &mut Queue) -> Vec<usize> {
    let sizes = std::iter::from_fn(|| (!queue.is_empty()).then(|| queue.tick()));
    sizes.take(10_000).filter(|&size| size > 0).collect()
}

fn result(mut ticket: Ticket) -> Result<Trajectory> {
    ticket.try_recv().unwrap().map(|outcome| outcome.rolled().unwrap().0)
}

#[track_caller]
fn assert_as_alone(ticket: Ticket, changes: Value) {
    assert!(result(ticket).unwrap().tensors == ENGINE.rollout(&request(changes)).unwrap().tensors);
}

/// Runs until a batch has run, since a slow machine may need several ticks to encode.
fn step(queue: &mut Queue) -> usize {
    std::iter::repeat_with(|| queue.tick()).take(100).find(|&size| size > 0).unwrap()
}

#[test]
fn requests_of_any_size_join_and_leave_between_steps() {
    let mut queue = queue();
    let (long, short) = (
        json!({"steps": 9, "samples_per_prompt": 3}),
        json!({"steps": 2, "width": 40, "cfg_scale": 1}),
    );
    let first = send(&mut queue, long.clone());
    assert_eq!(step(&mut queue), 6);
    let second = send(&mut queue, short.clone());
    let sizes = drain(&mut queue);
    assert_eq!(sizes.iter().filter(|&&size| size == 7).count(), 2, "{sizes:?}");
    assert_eq!(sizes.len(), 8);
    assert_as_alone(first, long);
    assert_as_alone(second, short);
}

#[test]
fn a_small_request_ends_before_a_large_one_has_taken_a_step() {
    let mut queue = queue();
    let _large = send(&mut queue, json!({"samples_per_prompt": 4000, "outputs": []}));
    let mut evaluations = step(&mut queue);
    let small = send(&mut queue, json!({"outputs": []}));
    while small.is_empty() {
        evaluations += queue.tick();
    }
    assert!(result(small).is_ok() && evaluations < 1000, "{evaluations}");
}

#[test]
fn an_abort_or_a_lost_caller_at_any_step_frees_the_work_at_once() {
    let mut queue = queue();
    for steps_taken in 0..=4 {
        let (named, lost) = (send(&mut queue, json!({"id": "mine"})), send(&mut queue, json!({})));
        let bystander = send(&mut queue, json!({"id": "mine too", "steps": 8}));
        (0..steps_taken).for_each(|_| _ = step(&mut queue));
        queue.abort(Some("mine"), "aborted");
        drop(lost);
        assert_eq!(result(named).unwrap_err().kind(), ErrorKind::Aborted);
        assert!(drain(&mut queue).iter().all(|&size| size == 2));
        assert_as_alone(bystander, json!({"steps": 8}));
    }
}

#[test]
fn each_kind_of_pause_keeps_its_meaning() {
    for (mode, steps_left) in [(Pause::Abort, 0), (Pause::Retract, 4), (Pause::InPlace, 2)] {
        let mut queue = queue();
        let early = send(&mut queue, json!({}));
        (0..2).for_each(|_| _ = step(&mut queue));
        assert!(!queue.flush());
        queue.pause(mode);
        let late = send(&mut queue, json!({"cfg_scale": 1}));
        assert_eq!((queue.tick(), queue.running()), (0, usize::from(steps_left == 2)));
        assert!(late.is_empty() && queue.flush());
        queue.resume();
        assert_eq!(drain(&mut queue).iter().sum::<usize>(), 2 * steps_left + 4);
        assert_as_alone(late, json!({"cfg_scale": 1}));
        match mode {
            Pause::Abort => assert_eq!(result(early).unwrap_err().kind(), ErrorKind::Aborted),
            _ => assert_as_alone(early, json!({})),
        }
    }
}

#[test]
fn a_request_that_fails_or_panics_does_so_alone() {
    let mut queue = queue();
    let previews = Some(Previews { count: 1, send: Box::new(|_| panic!("in a request")) });
    let panicking = send_with(&mut queue, json!({}), Extras { previews, ..Extras::default() });
    let poisonous = send(&mut queue, json!({"width": 24}));
    let overflowing = send(&mut queue, json!({"cfg_scale": 1e30, "latent_dtype": "f16"}));
    let bystander = send(&mut queue, json!({}));
    while !queue.is_empty() {
        queue.tick_with(&|batch, lanes| {
            assert!(batch.iter().all(|evaluation| evaluation.latent.dims()[2] != 6), "in a batch");
            diffusion::evaluate(&ENGINE, batch, lanes)
        });
    }
    for (ticket, cause) in
        [(panicking, "in a request"), (poisonous, "in a batch"), (overflowing, "NaN")]
    {
        let error = result(ticket).unwrap_err();
        assert!(error.is_in_the_work() && error.to_string().contains(cause), "{error}");
    }
    assert_as_alone(bystander, json!({}));
}

#[test]
fn the_budget_splits_groups_and_holds_requests_back_without_changing_a_bit() {
    // A sample's result takes 2,064 bytes, and its latents in flight 1,536.
    let limits = Limits { budget_bytes: 8.0 * 2064.0 + 3.5 * 1536.0, ..Limits::NONE };
    let mut queue = Queue::new(ENGINE.clone(), limits, 64);
    let group = json!({"samples_per_prompt": 8, "cfg_scale": 1, "shared_noise": true, "sde": {"steps": [0, 1, 2, 3]}});
    let tickets = [send(&mut queue, group.clone()), send(&mut queue, group.clone())];
    let too_large = send(&mut queue, json!({"samples_per_prompt": 11}));
    assert_eq!(result(too_large).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!((step(&mut queue), queue.running()), (1, 1));
    assert_eq!(drain(&mut queue).into_iter().max(), Some(3));
    tickets.into_iter().for_each(|ticket| assert_as_alone(ticket, group.clone()));
}

type Told = std::sync::mpsc::Receiver<Result<Status>>;

fn change(queue: &mut Queue, change: Change, accepted: Accepted, seconds: u64) -> Told {
    let (tell, told) = std::sync::mpsc::channel();
    queue.change(
        change,
        accepted,
        Duration::from_secs(seconds),
        Box::new(move |own| tell.send(own).unwrap()),
    );
    told
}

fn update() -> Change {
    Change::Weights(scaled(&["transformer.proj_out.weight"], 2.0), None)
}

/// A queue that has its engine to itself, with a request that has taken a step.
fn busy_queue(most_running: usize) -> (Queue, Ticket) {
    let mut queue = Queue::new(engine().into(), Limits::NONE, most_running);
    let ticket = send(&mut queue, json!({}));
    step(&mut queue);
    (queue, ticket)
}

#[track_caller]
fn assert_updated(ticket: Ticket) {
    let (mut fresh, got) = (engine(), result(ticket).unwrap());
    fresh.change(update()).unwrap();
    assert!(got.tensors == fresh.rollout(&request(json!({}))).unwrap().tensors);
    assert_eq!(got.header.provenance.weight_version, "1");
}

#[test]
fn a_commit_holds_new_requests_until_running_ones_end() {
    let (mut queue, early) = busy_queue(64);
    let told = change(&mut queue, update(), Accepted::Finish, 600);
    let late = send(&mut queue, json!({}));
    assert!(step(&mut queue) == 2 && told.try_recv().is_err());
    drain(&mut queue);
    assert_eq!(told.try_recv().unwrap().unwrap().version, "1");
    assert_as_alone(early, json!({}));
    assert_updated(late);
}

#[test]
fn a_commit_that_waits_too_long_or_is_wrong_changes_and_ends_nothing() {
    let (mut queue, early) = busy_queue(64);
    let late = change(&mut queue, update(), Accepted::Finish, 0).try_recv().unwrap();
    assert_eq!(late.err().unwrap().kind(), ErrorKind::WrongState);
    let wrong = change(&mut queue, Change::Version(String::new()), Accepted::Abort, 600);
    assert!(wrong.try_recv().unwrap().is_err());
    let next = send(&mut queue, json!({}));
    drain(&mut queue);
    [early, next].into_iter().for_each(|ticket| assert_as_alone(ticket, json!({})));
}

#[test]
fn a_commit_can_be_forced_and_restarts_what_is_paused() {
    let (mut queue, early) = busy_queue(64);
    change(&mut queue, update(), Accepted::Abort, 0).try_recv().unwrap().unwrap();
    assert_eq!(result(early).unwrap_err().kind(), ErrorKind::Aborted);

    let (mut queue, early) = busy_queue(64);
    queue.pause(Pause::InPlace);
    change(&mut queue, update(), Accepted::Finish, 0).try_recv().unwrap().unwrap();
    queue.resume();
    drain(&mut queue);
    assert_updated(early);
}

#[test]
fn sleep_finishes_accepted_work_unless_that_is_paused_or_aborted() {
    let sleep = || Change::Sleep { tags: Vec::new(), discards: false };
    let (mut queue, running) = busy_queue(1);
    let waiting = send(&mut queue, json!({}));
    let told = change(&mut queue, sleep(), Accepted::Finish, 600);
    assert_eq!(result(send(&mut queue, json!({}))).unwrap_err().kind(), ErrorKind::WrongState);
    drain(&mut queue);
    assert_eq!(told.try_recv().unwrap().unwrap().asleep.len(), 3);
    [running, waiting].into_iter().for_each(|ticket| assert_as_alone(ticket, json!({})));

    let (mut queue, running) = busy_queue(1);
    change(&mut queue, sleep(), Accepted::Abort, 0).try_recv().unwrap().unwrap();
    assert_eq!(result(running).unwrap_err().kind(), ErrorKind::Aborted);

    let (mut queue, paused) = busy_queue(1);
    queue.pause(Pause::InPlace);
    change(&mut queue, sleep(), Accepted::Finish, 0).try_recv().unwrap().unwrap();
    queue.resume();
    assert_eq!(queue.tick(), 0);
    for next in [sleep(), update(), Change::Wake(Vec::new())] {
        change(&mut queue, next, Accepted::Finish, 0).try_recv().unwrap().unwrap();
    }
    drain(&mut queue);
    assert_updated(paused);
}

#[test]
fn rows_with_different_adapters_share_a_batch_and_no_bit() {
    let mut engine = engine();
    for (name, phase) in [("policy", 0), ("ema", 1)] {
        engine.change(put(adapter(&engine, name, phase))).unwrap();
    }
    let stacks = [
        json!([{"name": "policy"}]),
        json!([]),
        json!([{"name": "ema", "scale": 0.5}, {"name": "policy", "scale": -1}]),
        json!(null),
        json!([{"name": "ema"}]),
    ];
    let requests = stacks.map(|lora| json!({"lora": lora, "samples_per_prompt": 2}));
    let alone = requests.clone().map(|own| engine.rollout(&request(own)).unwrap().tensors);
    assert!(alone[3] == alone[4] && (1..4).all(|at| !alone[..at].contains(&alone[at])));
    let mut queue = Queue::new(engine.into(), Limits::NONE, 64);
    let tickets = requests.map(|own| send(&mut queue, own));
    assert_eq!(drain(&mut queue).into_iter().max(), Some(20));
    assert!(tickets.map(|ticket| result(ticket).unwrap().tensors) == alone);
}
