//! How long a small request for text waits behind large ones, counted in batches.

use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::checkpoint::Checkpoint;
use crate::engine::ar::{self, Reports, Transcript, Writing};
use crate::engine::registry::Registry;
use crate::engine::{Blueprint, Hardware};
use crate::options::{Device, EngineOptions};
use crate::pipelines::Selection;
use crate::progress::SILENT;
use crate::rollout::Request;

/// Its pages are too few for any of the crowds.
fn queue() -> Queue {
    let files = include_str!("../../../assets/random/qwen3-moe.json");
    let options = EngineOptions {
        device: Device::Cpu,
        max_total_tokens: Some(8192),
        chunked_prefill_size: Some(64),
        ..EngineOptions::default()
    };
    let checkpoint = Checkpoint::random("random", files, SILENT).unwrap();
    let selection = Selection::Needed { text_encoders: true, vae: true };
    let blueprint =
        Blueprint::of(checkpoint, Hardware::open(&options).unwrap(), &options, &selection);
    Queue::new(
        blueprint.unwrap().load().unwrap().into(),
        Limits::NONE,
        MemoryPool::new(f64::INFINITY),
        256,
    )
}

fn prompt(number: usize, length: usize, samples: usize, new_tokens: usize) -> Value {
    let ids = [vec![number % 200, number / 200], vec![7; length - 2]].concat();
    json!({"input_ids": [ids], "samples_per_prompt": samples, "max_new_tokens": new_tokens, "seed": number})
}

/// Returns the first prompt's transcript.
fn call(queue: &mut Queue, prompts: &[Value]) -> Arc<Transcript> {
    let writing = |prompt: &Value| {
        let fields = Request::from_json(&prompt.to_string()).unwrap().fields;
        let language = queue.engine.model.language().unwrap();
        let fields = ar::resolve(language, Limits::NONE, fields, ar::DEFAULT_LENGTH).unwrap();
        let transcript = Arc::new(Transcript::new(fields.group_size(), Arc::default()));
        Writing { fields: Arc::new(fields), reports: Reports::default(), transcript }
    };
    let prompts: Vec<Writing> = prompts.iter().map(writing).collect();
    let transcript = prompts[0].transcript.clone();
    let order = Order::Write(prompts);
    let place = Registry::new(1).register(&order, 0).unwrap();
    let memory = RequestMemory::new(&queue.account);
    queue.accept(order, Caller { reply: oneshot::channel().0, place, memory });
    transcript
}

/// The tokens that a request has after four batches. The one under way when it arrives is the fifth.
fn after_four_batches(queue: &mut Queue, request: Value) -> Vec<u32> {
    let transcript = call(queue, &[request]);
    (0..4).for_each(|_| _ = queue.tick());
    transcript.samples()[0].drawn.iter().map(|drawn| drawn.token).collect()
}

#[test]
fn a_request_for_two_tokens_is_answered_within_five_batches_whatever_is_queued() {
    let small = prompt(1234, 40, 1, 2);
    let alone = after_four_batches(&mut queue(), small.clone());
    assert_eq!(alone.len(), 2);
    let singly = |count, length, samples| {
        (0..count).map(|at| vec![prompt(at, length, samples, 999)]).collect()
    };
    let crowds: [(Vec<Vec<Value>>, bool); 6] = [
        (singly(1, 20, 512), true),
        (vec![(0..1000).map(|at| prompt(at, 3, 1, 999)).collect()], true),
        (singly(1, 4000, 1), true),
        (singly(300, 3, 1), false),
        ((0..300).map(|at| vec![prompt(at, 500, 1, 1)]).collect(), false),
        (singly(20, 2000, 64), false),
    ];
    for (number, (calls, is_one_call)) in crowds.into_iter().enumerate() {
        let mut queue = queue();
        calls.iter().for_each(|prompts| _ = call(&mut queue, prompts));
        (0..12).for_each(|_| _ = queue.tick());
        assert_eq!(after_four_batches(&mut queue, small.clone()), alone, "crowd {number}");
        // Beside a single large call, a longer request starts as soon.
        if is_one_call {
            let started = after_four_batches(&mut queue, prompt(1235, 40, 1, 500));
            assert!(!started.is_empty(), "crowd {number}");
        }
    }
}
