//! How long a small request for text waits behind large ones, counted in batches.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::checkpoint::Checkpoint;
use crate::engine::active::Caller;
use crate::engine::core::EngineCore;
use crate::engine::llm::{SharedOutput, TextRequest};
use crate::engine::registry::Registry;
use crate::engine::{Engine, EngineRequest, RequestMemory};
use crate::memory::{Limits, MemoryPool};
use crate::options::{Device, EngineOptions};
use crate::pipelines::Selection;
use crate::progress::SILENT;
use crate::request::{RawRequest, SamplingParams};
use crate::runner::{Hardware, ModelLoader};

/// Its pages are too few for any of the crowds.
fn core() -> EngineCore {
    let files = include_str!("../../../assets/random/qwen3-moe.json");
    let options = EngineOptions {
        device: Device::Cpu,
        max_total_tokens: Some(8192),
        chunked_prefill_size: Some(64),
        ..EngineOptions::default()
    };
    let checkpoint = Checkpoint::random("random", files, SILENT).unwrap();
    let selection = Selection::Needed { text_encoders: true, vae: true };
    let loader =
        ModelLoader::new(checkpoint, Hardware::open(&options).unwrap(), &options, &selection);
    let engine = Engine::start(loader.unwrap()).unwrap();
    EngineCore::new(engine.state, Limits::NONE, MemoryPool::new(f64::INFINITY), 256)
}

fn prompt(number: usize, length: usize, samples: usize, new_tokens: usize) -> Value {
    let ids = [vec![number % 200, number / 200], vec![7; length - 2]].concat();
    json!({"input_ids": [ids], "samples_per_prompt": samples, "max_new_tokens": new_tokens, "seed": number})
}

/// Returns the first prompt's output.
fn call(core: &mut EngineCore, prompts: &[Value]) -> Arc<SharedOutput> {
    let language = core.state.runner().model.language().unwrap();
    let check = |prompt: &Value| {
        let request = RawRequest::from_json(&prompt.to_string()).unwrap();
        let params = SamplingParams::check(language, Limits::NONE, request).unwrap();
        TextRequest::streamed(params, Arc::default())
    };
    let prompts: Vec<_> = prompts.iter().map(check).collect();
    let output = prompts[0].output.clone();
    let request = EngineRequest::Text(prompts);
    let registration = Registry::new(1).register(&request, 0).unwrap();
    let memory = RequestMemory::new(&core.memory);
    core.add_request(request, Caller { reply: oneshot::channel().0, registration, memory });
    output
}

/// The tokens that a request has after four batches. The one under way when it arrives is the fifth.
fn after_four_batches(core: &mut EngineCore, request: Value) -> Vec<u32> {
    let output = call(core, &[request]);
    (0..4).for_each(|_| _ = core.step());
    output.samples()[0].tokens.iter().map(|sampled| sampled.token).collect()
}

#[test]
fn a_request_for_two_tokens_is_answered_within_five_batches_whatever_is_queued() {
    let small = prompt(1234, 40, 1, 2);
    let alone = after_four_batches(&mut core(), small.clone());
    assert_eq!(alone.len(), 2);
    let singly = |count, length, samples| {
        (0..count).map(|index| vec![prompt(index, length, samples, 999)]).collect()
    };
    let crowds: [(Vec<Vec<Value>>, bool); 6] = [
        (singly(1, 20, 512), true),
        (vec![(0..1000).map(|index| prompt(index, 3, 1, 999)).collect()], true),
        (singly(1, 4000, 1), true),
        (singly(300, 3, 1), false),
        ((0..300).map(|index| vec![prompt(index, 500, 1, 1)]).collect(), false),
        (singly(20, 2000, 64), false),
    ];
    for (number, (calls, is_one_call)) in crowds.into_iter().enumerate() {
        let mut core = core();
        calls.iter().for_each(|prompts| _ = call(&mut core, prompts));
        (0..12).for_each(|_| _ = core.step());
        assert_eq!(after_four_batches(&mut core, small.clone()), alone, "crowd {number}");
        // Beside a single large call, a longer request starts as soon.
        if is_one_call {
            let started = after_four_batches(&mut core, prompt(1235, 40, 1, 500));
            assert!(!started.is_empty(), "crowd {number}");
        }
    }
}
