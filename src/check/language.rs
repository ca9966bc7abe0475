//! The checks of one language model.

use serde_json::json;

use super::distance::Distance;
use super::promises::{same_alone, same_tensors};
use super::{OnRow, Row};
use crate::engine::Engine;
use crate::error::Result;
use crate::options::EngineOptions;
use crate::rollout::Request;

pub fn run(
    subject: &str,
    mut engine: Engine,
    load: &dyn Fn(&EngineOptions) -> Result<Engine>,
    [options, reference]: [&EngineOptions; 2],
    limit: Distance,
    on_row: OnRow,
) -> Result<()> {
    // The longer prompt's completions cross from one page into the next.
    let size = engine.model.language()?.vocab_size;
    let prompts = [5, 60]
        .map(|length| (0..length).map(|index| (7 * index + length) % size).collect::<Vec<_>>());
    let fields = json!({
        "input_ids": prompts, "samples_per_prompt": 2, "max_new_tokens": 7, "ignore_eos": true,
        "temperature": 0.7, "top_k": 50, "seed": 0,
    });
    let request = Request::from_json(&fields.to_string())?;
    let batched = match engine.rollout(&request) {
        Ok(batched) => batched,
        Err(error) => {
            on_row(Row::stopped(subject, "every check", &error));
            return Ok(());
        }
    };
    let mut note = |check, row: Result<Row>| Row::report(on_row, subject, check, row);
    let mut exact =
        |check, same: Result<bool>| note(check, same.map(|same| Row::exact(subject, check, same)));
    let again =
        |engine: &Engine| engine.rollout(&request).map(|again| same_tensors(&again, &batched));
    exact("the same request again, from the prefix cache", again(&engine));
    exact("a sample alone and in a batch", same_alone(&engine, &batched));
    exact(
        "decoding against scoring the whole sequence",
        engine.replay(&batched).map(|replay| replay.drift().max == 0.0),
    );
    exact(
        "sleep and wake",
        engine.sleep().and_then(|()| engine.wake()).and_then(|()| again(&engine)),
    );
    drop(engine);

    let small_cache = EngineOptions {
        max_total_tokens: Some(128),
        chunked_prefill_size: Some(23),
        cuda_graphs: !options.cuda_graphs,
        ..options.clone()
    };
    exact(
        "chunked and retracted, with graphs switched",
        load(&small_cache).and_then(|engine| again(&engine)),
    );
    let check = "log-probabilities, against the reference";
    let scores = load(reference).and_then(|engine| engine.replay(&batched));
    let gap = scores.map(|replay| {
        Distance::between(&batched.tensors["log_probs"].to_f32(), &replay.log_probs().to_f32())
    });
    note(check, gap.map(|gap| Row::exact(subject, check, true).near(gap, limit)));
    Ok(())
}
