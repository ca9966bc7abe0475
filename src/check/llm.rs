//! The checks of one language model.

use serde_json::json;

use super::Reporter;
use super::distance::Distance;
use super::model::{replays_exactly, reproduces, same_alone};
use crate::engine::Engine;
use crate::error::Result;
use crate::options::EngineOptions;
use crate::request::RawRequest;

pub fn run(
    mut engine: Engine,
    load: &dyn Fn(&EngineOptions) -> Result<Engine>,
    [options, reference]: [&EngineOptions; 2],
    limit: Distance,
    checks: &mut Reporter,
) -> Result<()> {
    // The longer prompt's completions cross from one page into the next.
    let size = engine.model().language()?.vocab_size;
    let prompts = [5, 60]
        .map(|length| (0..length).map(|index| (7 * index + length) % size).collect::<Vec<_>>());
    let fields = json!({
        "input_ids": prompts, "samples_per_prompt": 2, "max_new_tokens": 7, "ignore_eos": true,
        "temperature": 0.7, "top_k": 50, "seed": 0,
    });
    let request = RawRequest::from_json(&fields.to_string())?;
    let Some(batched) = checks.prerequisite("every check", engine.rollout(&request)) else {
        return Ok(());
    };
    let again = |engine: &Engine| reproduces(engine, &request, &batched);
    checks.exact("the same request again, from the prefix cache", again(&engine));
    checks.exact("a sample alone and in a batch", same_alone(&engine, &batched));
    checks.exact("decoding against scoring the whole sequence", replays_exactly(&engine, &batched));
    let woken = engine.sleep().and_then(|()| engine.wake());
    checks.exact("sleep and wake", woken.and_then(|()| again(&engine)));
    drop(engine);

    let small_cache = EngineOptions {
        max_total_tokens: Some(128),
        chunked_prefill_size: Some(23),
        cuda_graphs: !options.cuda_graphs,
        ..options.clone()
    };
    let same = load(&small_cache).and_then(|engine| again(&engine));
    checks.exact("chunked and retracted, with graphs switched", same);
    let scores = load(reference).and_then(|engine| engine.replay(&batched));
    let gap = scores.map(|replay| {
        Distance::between(&batched.tensors["log_probs"].to_f32(), &replay.log_probs().to_f32())
    });
    checks.near("log-probabilities, against the reference", gap, limit);
    Ok(())
}
