//! Language models: transformers' answers, and the same bits however a token was computed.

use rollflow::{Engine, KernelChoice, Request, Trajectory};
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{ENGINE, LANGUAGE_MODELS, Twin, linears};

/// Prompts that end before, at and after the edges of pages, and that share their beginnings.
fn groups(changes: Value) -> Request {
    let prompts = [1, 63, 64, 65, 128, 150, 150, 200]
        .map(|length| (0..length).map(|at| 7 * at % 400).collect::<Vec<_>>());
    let fields = json!({"input_ids": prompts, "samples_per_prompt": 4, "max_new_tokens": 70, "temperature": 0.7, "seed": 1});
    request(&merged(fields, changes))
}

fn write(engine: &Engine, changes: Value) -> Trajectory {
    let fields = json!({"prompts": ["a red circle"], "samples_per_prompt": 2, "max_new_tokens": 9, "seed": 1});
    engine.rollout(&request(&merged(fields, changes))).unwrap()
}

#[test]
fn greedy_tokens_and_their_log_probabilities_are_those_of_transformers() {
    for (model, kernels) in LANGUAGE_MODELS
        .into_iter()
        .flat_map(|own| [(own, KernelChoice::Fast), (own, KernelChoice::Reference)])
    {
        let record = read_json(in_repository(&format!("tests/records/twins/{model}.json")));
        let engine = Twin::new(model).load(|own| own.kernels = kernels).unwrap();
        let fields = json!({"input_ids": record["input_ids"], "max_new_tokens": 24, "temperature": 0, "ignore_eos": true});
        let ours = engine.rollout(&request(&fields)).unwrap();
        let theirs = |name: &str| {
            serde_json::from_value::<Vec<Vec<f32>>>(record[name].clone()).unwrap().concat()
        };
        assert_eq!(floats(&ours, "tokens"), theirs("tokens"), "{model}");
        let gaps: Vec<f32> = floats(&ours, "log_probs")
            .iter()
            .zip(theirs("log_probs"))
            .map(|(a, b)| (a - b).abs())
            .collect();
        let (largest, mean) = (
            gaps.iter().copied().fold(0.0, f32::max),
            gaps.iter().sum::<f32>() / gaps.len() as f32,
        );
        println!("{model}: largest difference {largest:.1e}, mean {mean:.1e}");
        assert!(largest <= 1e-3 && mean <= 5e-5, "{model}: {largest} {mean}");
    }
}

#[test]
fn scoring_a_whole_sequence_gives_the_bits_of_decoding_it() {
    let steered = json!({
        "top_k": 20, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.5, "presence_penalty": -0.2,
        "repetition_penalty": 1.3, "logit_bias": {"5": 2}, "stop_token_ids": [5], "min_new_tokens": 3,
    });
    for twin in LANGUAGE_MODELS.map(Twin::new) {
        let (engine, uncached) =
            (twin.engine(), twin.load(|own| own.prefix_cache = false).unwrap());
        for changes in [json!({"temperature": 1}), json!({}), steered.clone()] {
            let trajectory = engine.rollout(&groups(changes)).unwrap();
            assert_eq!(
                Some(uncached.replay(&trajectory).unwrap().log_probs()),
                trajectory.tensor("log_probs")
            );
            assert_eq!(engine.replay(&trajectory).unwrap().drift().max, 0.0);
        }
    }
}

#[test]
fn a_sample_is_the_same_alone_among_32_chunked_retracted_cached_and_after_sleep() {
    for twin in LANGUAGE_MODELS.map(Twin::new) {
        let mut engine = twin.engine();
        let together = engine.rollout(&groups(json!({}))).unwrap();
        assert_ne!(row(&together, "tokens", 0), row(&together, "tokens", 1));
        for (tokens, chunk, caches) in
            [(4096, 1, true), (270, 37, true), (270, 512, false), (600, 64, true)]
        {
            let cramped = twin.load(|own| {
                (own.max_total_tokens, own.chunked_prefill_size) = (Some(tokens), Some(chunk));
                (own.prefix_cache, own.threads) = (caches, Some(1));
            });
            assert_same_tensors(&cramped.unwrap().rollout(&groups(json!({}))).unwrap(), &together);
        }
        for slice in [0, 9, 22, 31].map(|at| together.select(&[at]).unwrap()) {
            assert_same_tensors(&engine.rollout(&slice.request()).unwrap(), &slice);
            engine.sleep().and_then(|()| engine.wake()).unwrap();
        }
    }
}

#[test]
fn no_keys_or_values_outlive_the_weights_or_adapters_that_made_them() {
    for twin in LANGUAGE_MODELS.map(Twin::new) {
        let (mut engine, weights) =
            (twin.load(|own| own.enable_lora = true).unwrap(), twin.all_weights());
        let base = write(&engine, json!({}));
        engine.update_weights(&weights.bytes()).unwrap();
        let mut layers = linears(&weights);
        layers.retain(|(name, _)| !name.contains("experts"));
        engine.load_adapter(&twin.adapter("policy", &layers, 0.0)).unwrap();
        assert_same_tensors(&write(&engine, json!({})), &base);

        let path = twin.adapter("policy", &layers, 0.3);
        engine.load_adapter(&path).unwrap();
        let adapted = write(&engine, json!({}));
        assert_ne!(adapted.tensor("log_probs"), base.tensor("log_probs"));
        assert_same_tensors(
            &adapted,
            &write(&twin.load(|own| own.lora = vec![path]).unwrap(), json!({})),
        );
        assert_eq!(engine.replay(&adapted).unwrap().drift().max, 0.0);
        assert_same_tensors(&write(&engine, json!({"lora": []})), &base);

        let name = "model.layers.0.self_attn.v_proj.weight";
        twin.edit_weights("model.safetensors", |own| {
            negate(&mut own.tensors.get_mut(name).unwrap().2)
        });
        engine.update_weights(&twin.all_weights().bytes()).unwrap();
        assert!(engine.replay(&base).unwrap().drift().max > 1e-3);
        assert_same_tensors(
            &write(&engine, json!({"lora": []})),
            &write(&twin.engine(), json!({})),
        );
    }
}

#[test]
fn trajectories_are_sliced_joined_and_checked() {
    let engine = Twin::new("qwen3").engine();
    let stopping =
        json!({"stop_token_ids": [5], "logit_bias": {"5": 4}, "prompts": ["a", "two cats"]});
    let whole = write(&engine, stopping);
    assert!(floats(&whole, "lengths").iter().any(|&length| length < 9.0));
    let parts = [[0, 1], [2, 3]].map(|rows| whole.select(&rows).unwrap());
    let joined = Trajectory::concat(&parts).unwrap();
    assert_same_tensors(&joined, &whole);
    assert_eq!(header(&joined)["completions"], header(&whole)["completions"]);
    for name in ["tokens", "log_probs", "lengths", "prompt_index"] {
        let mut document = Document::of(&whole);
        document.tensors.get_mut(name).unwrap().2.fill(0xff);
        assert_refused(Trajectory::from_bytes(&document.bytes()), "tensor");
    }
    assert_refused(ENGINE.replay(&whole), "is a language model's");
    assert_refused(engine.replay(&roll(&ENGINE, json!({"sde": {}}))), "is a diffusion model's");
}

#[test]
fn a_trajectory_of_tokens_in_format_1_opens_whole() {
    let path = in_repository("tests/formats/tokens-1.safetensors");
    let (trajectory, stored) = (Trajectory::load(&path).unwrap(), Document::open(&path));
    let again = Document::of(&trajectory);
    assert_eq!((again.json, again.tensors), (stored.json, stored.tensors));
    assert!(Twin::new("qwen3").engine().replay(&trajectory).unwrap().drift().max <= 1e-3);
}

#[test]
fn wrong_requests_and_checkpoints_are_refused_by_name() {
    let twin = Twin::new("qwen3");
    let engine = twin.engine();
    let wrong = [
        (json!({"input_ids": [vec![1; 513]]}), "context length of 512"),
        (json!({"max_new_tokens": 313}), "max_new_tokens of 313"),
        (json!({"input_ids": [[433]]}), "outside the vocabulary of 433"),
        (json!({"input_ids": [[]]}), "at least one token"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_k": 0}), "top_k"),
        (json!({"top_p": 0}), "top_p"),
        (json!({"logit_bias": {"a": 1}}), "logit_bias"),
        (json!({"stop": [""]}), "stop"),
        (json!({"seeds": [1]}), "seeds has 1 entries for 32"),
        (json!({"steps": 3}), "`steps` applies only to a diffusion model"),
    ];
    wrong
        .into_iter()
        .for_each(|(changes, cause)| assert_refused(engine.rollout(&groups(changes)), cause));
    assert_refused(
        ENGINE.rollout(&small(json!({"top_k": 3}))),
        "`top_k` applies only to a language model",
    );
    twin.edit_json("config.json", "tie_word_embeddings", json!(true));
    assert_refused(twin.load(|_| {}), "lm_head.weight differs");
    let mut tied = Twin::new("qwen2.5").engine();
    let mut update = twin.all_weights();
    update.tensors.retain(|name, _| !name.contains("layers"));
    assert_refused(tied.update_weights(&update.bytes()), "differs");
    update
        .tensors
        .insert("lm_head.weight".into(), update.tensors["model.embed_tokens.weight"].clone());
    tied.update_weights(&update.bytes()).unwrap();
    twin.edit_json("config.json", "rope_scaling", json!({"rope_type": "longrope"}));
    assert_refused(twin.load(|_| {}), "rope_type `longrope`");
    twin.edit_json("config.json", "architectures", json!(["GemmaForCausalLM"]));
    assert_refused(
        twin.load(|_| {}),
        "GemmaForCausalLM is not supported; rollflow runs LlamaForCausalLM",
    );
}

#[test]
fn the_commands_generate_roll_out_and_replay_text() {
    let (twin, shell) = (Twin::new("qwen2.5"), Shell::new());
    let flags = format!("--model {} --seed 3 --max-new-tokens 12 --temperature 2", twin.folder());
    shell.run(&format!("rollout --prompt two+cats --chat -n 2 -o t {flags}"));
    let text =
        Document::open(shell.path("t")).json["completions"][0]["text"].as_str().unwrap().to_owned();
    assert_eq!(shell.run(&format!("generate two+cats {flags}")), format!("{text}\n"));
    assert_eq!(shell.run("replay t"), "drift: mean 0, max 0\n");
    assert!(
        shell.run("inspect t").contains("tokens")
            && shell.run(&format!("inspect {}", twin.folder())).contains("Qwen2")
    );
    assert_fails(
        shell.command(&format!("generate a -o a.png {flags}")).output().unwrap(),
        2,
        "makes text",
    );
}
