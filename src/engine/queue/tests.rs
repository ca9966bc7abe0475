use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::engine::lifecycle::tests::{adapter, engine, put, scaled};
use crate::engine::registry::Registry;
use crate::engine::{Change, Edit, Extras, Previews};
use crate::rollout::request::Fields;
use crate::rollout::{Request, Trajectory};

static ENGINE: LazyLock<Arc<Engine>> = LazyLock::new(|| engine().into());

type Ticket = oneshot::Receiver<Result<Outcome>>;

fn request(changes: Value) -> Request {
    let mut fields = json!({"prompts": ["a red circle"], "width": 16, "height": 16, "steps": 4, "seed": 1, "sde": {}});
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Request::from_json(&fields.to_string()).unwrap()
}

static REGISTRY: LazyLock<Arc<Registry>> = LazyLock::new(|| Registry::new(usize::MAX));

fn send_with(queue: &mut Queue, changes: Value, extras: Extras) -> Ticket {
    let (reply, ticket) = oneshot::channel();
    let order = Order::Rollout(Cow::Owned(request(changes)), extras);
    let place = REGISTRY.register(&order, u64::MAX).unwrap();
    queue.accept(order, Caller { reply, place, memory: RequestMemory::new(&queue.account) });
    ticket
}

fn queue_of(engine: Arc<Engine>, limits: Limits, most_running: usize) -> Queue {
    Queue::new(engine, limits, MemoryPool::new(limits.budget_bytes), most_running)
}

fn send(queue: &mut Queue, changes: Value) -> Ticket {
    send_with(queue, changes, Extras::default())
}

fn queue() -> Queue {
    queue_of(ENGINE.clone(), Limits::NONE, 64)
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
fn an_abort_at_any_step_frees_the_work_at_once() {
    let mut queue = queue();
    for steps_taken in 0..=4 {
        let named = send(&mut queue, json!({"id": "mine"}));
        let bystander = send(&mut queue, json!({"id": "mine too", "steps": 8}));
        (0..steps_taken).for_each(|_| _ = step(&mut queue));
        assert!(REGISTRY.abort(Some("mine"), "aborted"));
        queue.drop_cancelled();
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
    let group = json!({"id": "a", "samples_per_prompt": 8, "cfg_scale": 1, "shared_noise": true, "sde": {"steps": [0, 1, 2, 3]}});
    let echo = ENGINE.rollout(&request(group.clone())).unwrap().header.request;
    let echo = Fields { lora: None, ..echo }.echo_bytes();
    let limits = Limits { budget_bytes: echo + 8.0 * 2064.0 + 3.5 * 1536.0, ..Limits::NONE };
    let mut queue = queue_of(ENGINE.clone(), limits, 64);
    let tickets = [send(&mut queue, group.clone()), send(&mut queue, group.clone())];
    let too_large = send(&mut queue, json!({"samples_per_prompt": 12}));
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
    let mut queue = queue_of(engine().into(), Limits::NONE, most_running);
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
    let mut queue = queue_of(engine.into(), Limits::NONE, 64);
    let tickets = requests.map(|own| send(&mut queue, own));
    assert_eq!(drain(&mut queue).into_iter().max(), Some(20));
    assert!(tickets.map(|ticket| result(ticket).unwrap().tensors) == alone);
}

#[test]
fn an_adapter_that_no_running_request_uses_changes_at_once() {
    let mut engine = engine();
    for (name, phase) in [("first", 0), ("policy", 1)] {
        engine.change(put(adapter(&engine, name, phase))).unwrap();
    }
    let with = |name: &str| json!({"lora": [{"name": name}]});
    let alone = engine.rollout(&request(with("policy"))).unwrap().tensors;
    let mut queue = queue_of(engine.into(), Limits::NONE, 64);
    let running = send(&mut queue, with("policy"));
    step(&mut queue);

    let unload =
        Change::Adapters(Edit { remove: Some("first".to_owned()), ..Edit::default() }, None);
    for next in
        [put(adapter(queue.engine(), "first", 1)), unload, put(adapter(queue.engine(), "other", 0))]
    {
        change(&mut queue, next, Accepted::Finish, 0).try_recv().unwrap().unwrap();
    }
    // One that is in use waits, and holds back only the requests that would use it.
    let sync = put(adapter(queue.engine(), "policy", 0));
    let told = change(&mut queue, sync, Accepted::Finish, 600);
    let [held, passing] = ["policy", "other"].map(|name| send(&mut queue, with(name)));
    step(&mut queue);
    assert!(told.try_recv().is_err() && queue.running() == 2);
    let unrelated = Edit { add: vec![adapter(queue.engine(), "late", 0)], ..Edit::default() };
    change(&mut queue, Change::Adapters(unrelated, None), Accepted::Finish, 0)
        .try_recv()
        .unwrap()
        .unwrap();
    let base = send(&mut queue, json!({"lora": []}));
    drain(&mut queue);

    let [running, held, passing, base] =
        [running, held, passing, base].map(|ticket| result(ticket).unwrap());
    assert!(running.tensors == alone && held.tensors == passing.tensors && held.tensors != alone);
    let versions = [running, held, passing, base].map(|made| made.header.provenance.weight_version);
    assert_eq!(versions, ["2", "7", "5", "0"]);
}

#[test]
fn a_change_that_aborts_does_not_wait_behind_one_that_does_not() {
    let (mut queue, running) = busy_queue(64);
    let patient = change(&mut queue, update(), Accepted::Finish, 600);
    let sleep = Change::Sleep { tags: Vec::new(), discards: false };
    change(&mut queue, sleep, Accepted::Abort, 600).try_recv().unwrap().unwrap();
    assert_eq!(patient.try_recv().unwrap().unwrap().version, "1");
    assert_eq!(result(running).unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn an_interrupted_batch_costs_its_other_requests_no_bit() {
    let mut queue = queue_of(engine().into(), Limits::NONE, 64);
    let doomed = send(&mut queue, json!({"id": "doomed", "samples_per_prompt": 3}));
    let bystander = send(&mut queue, json!({}));
    step(&mut queue);
    let engine = queue.engine.clone();
    let size = queue.tick_with(&|batch, lanes| {
        REGISTRY.abort(Some("doomed"), "aborted");
        let outcome = diffusion::evaluate(&engine, batch, lanes);
        assert!(outcome.is_err());
        outcome
    });
    assert_eq!(size, 0);
    // Decoding cannot go on from where it was interrupted, so the request starts again.
    (0..3).for_each(|_| _ = step(&mut queue));
    let urgent = engine.interrupt.stop_batches();
    queue.tick();
    assert_eq!((queue.running(), queue.is_empty()), (0, false));
    drop(urgent);
    drain(&mut queue);
    assert_eq!(result(doomed).unwrap_err().kind(), ErrorKind::Aborted);
    assert_as_alone(bystander, json!({}));
}
