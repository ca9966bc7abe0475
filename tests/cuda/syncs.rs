//! A sync over CUDA IPC moves no weights through the host, and drops no graph.

use half::bf16;
use safetensors::Dtype;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::gpu::Emulator;
use crate::ipc::Bucket;
use crate::support::*;
use crate::traffic::{CountedServer, Traffic};
use crate::twin::{Twin, linears};

const UPDATE: &str = "/update_weights_from_tensor";
const POLICY: &str = "/v1/adapters/policy";
const TWO_RANKS: &[&str] = &["--tp-size", "2"];

/// The little-endian word sums of a tensor in bf16, as the docs define them.
fn word_sums(document: &Document, name: &str) -> Vec<u8> {
    let (dtype, _, bytes) = &document.tensors[name];
    let values: Vec<f32> = match dtype {
        Dtype::BF16 => bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).into()).collect(),
        _ => document.array(name).unwrap().to_f32(),
    };
    let word = |value: f32| i64::from(bf16::from_f32(value).to_bits() as i16);
    let sum = |run: &[f32]| run.iter().zip(0..).map(|(&x, at)| word(x) * (2 * at + 1)).sum::<i64>();
    values.chunks(4096).flat_map(|run| sum(run).to_le_bytes()).collect()
}

/// For each rank's shard, only 8 bytes of verdicts and 8 for each run of word sums may come back.
#[track_caller]
fn assert_stayed_on_gpu(traffic: &Traffic, sent: &Document) {
    let runs = |shape: &[usize]| shape.iter().product::<usize>().div_ceil(4096);
    let allowed: usize = sent.tensors.values().map(|(_, shape, _)| 2 * 8 * (1 + runs(shape))).sum();
    let bytes: usize = sent.tensors.values().map(|(_, _, bytes)| bytes.len()).sum();
    assert!(10 * allowed < bytes, "the tensors are too small to tell");
    assert!(traffic.uploaded_bytes == 0 && traffic.downloaded_bytes <= allowed, "{traffic:?}");
}

/// A rollout after the graphs have been captured, which must need no new one.
#[track_caller]
fn sample_with_old_graphs(served: &CountedServer) -> Vec<Vec<u8>> {
    let mut sample = Vec::new();
    assert_eq!(served.count(|| sample = served.sample()).graphs_captured, 0);
    sample
}

/// Returns how many graphs it took.
fn warm_up(served: &CountedServer) -> usize {
    served.count(|| (0..2).for_each(|_| drop(served.sample()))).graphs_captured
}

/// Negates a third of the denoiser or the language model, on disk too, and returns all of it as a
/// trainer would send it. A second call undoes the first.
pub fn train(twin: &Twin) -> Document {
    let listed = read_json(twin.path("weights.json"));
    let is_trained = |name: &str| name.starts_with("transformer") || name.starts_with("model");
    for file in listed.as_object().unwrap().keys().filter(|file| is_trained(file)) {
        twin.edit_weights(file, |document| {
            let matrices = document.tensors.values_mut().filter(|(_, shape, _)| shape.len() > 1);
            matrices.for_each(|(_, _, bytes)| bytes.chunks_mut(4).step_by(3).for_each(negate));
        });
    }
    let mut weights = twin.all_weights();
    weights.tensors.retain(|name, _| is_trained(name) || name.starts_with("lm_head"));
    if let Some(embedding) = weights.tensors.get("model.embed_tokens.weight").cloned() {
        weights.tensors.entry("lm_head.weight".to_owned()).or_insert(embedding);
    }
    weights
}

/// Sends the weights from an odd address, and verifies their fingerprints as Python's client does.
fn sync_weights(served: &CountedServer, weights: &Document) -> Traffic {
    served.count(|| {
        let reply = served.post(UPDATE, &Bucket::of(1, weights).fields());
        let placements = reply["placements"].as_array().unwrap();
        let fingerprint = |placement: &Value| {
            let name = placement["from"].as_str().unwrap();
            let axes: Vec<_> = weights.tensors[name].1.iter().map(usize::to_string).collect();
            let comma = if axes.len() == 1 { "," } else { "" };
            let hasher =
                Sha256::new_with_prefix(format!("torch.bfloat16({}{comma})", axes.join(", ")));
            let digest = hasher.chain_update(word_sums(weights, name)).finalize();
            (placement["name"].as_str().unwrap().to_owned(), format!("{digest:x}"))
        };
        let expected: Value = placements.iter().map(fingerprint).collect();
        let check =
            json!({"target_module": placements[0]["module"], "expected_fingerprints": expected});
        served.post("/update_weights_from_tensor_checker", &check);
    })
}

fn full_weights(model: &'static str, flags: &[&str]) {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new(model);
    let served = CountedServer::start(&twin, flags);
    assert!(warm_up(&served) > 0);
    let original = served.sample();

    let weights = train(&twin);
    assert_stayed_on_gpu(&sync_weights(&served, &weights), &weights);
    let trained = sample_with_old_graphs(&served);
    assert_ne!(trained, original);
    assert_eq!(trained, CountedServer::start(&twin, flags).sample());

    // The order of a trainer that shares the GPU. Waking uploads only what it has not sent.
    served.sleep();
    let weights = train(&twin);
    assert_stayed_on_gpu(&sync_weights(&served, &weights), &weights);
    let is_sent = |name: &&String| !name.starts_with("lm_head");
    let elements = |name| weights.tensors[name].1.iter().product::<usize>();
    let sent_bytes: usize =
        weights.tensors.keys().filter(is_sent).map(|name| 2 * elements(name)).sum();
    let wake = served.count(|| served.wake());
    assert!(wake.uploaded_bytes <= served.weight_bytes() - sent_bytes, "{wake:?}");
    assert_eq!(served.sample(), original);
}

#[test]
fn a_denoiser_is_synced_on_the_gpu() {
    full_weights("sd3.5-medium", &[]);
}

#[test]
fn a_language_model_with_a_tied_head_is_synced_on_the_gpu() {
    full_weights("qwen2.5", &[]);
}

#[test]
fn shards_reach_other_ranks_through_nccl() {
    full_weights("qwen2.5", TWO_RANKS);
}

#[test]
fn a_rank_whose_gpu_is_nearly_full_gets_its_shards_through_the_host() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen2.5");
    let taken = (13_usize << 30).to_string();
    let served =
        CountedServer::start_with(&twin, TWO_RANKS, &[("EMULATOR_TAKEN_OF_GPU_1", &taken)]);
    let traffic = sync_weights(&served, &train(&twin));
    let info = served.call("GET", "/server_info", b"");
    assert_eq!(traffic.uploaded_bytes, info["ranks"][1]["weight_bytes"]);
    assert_eq!(served.sample(), CountedServer::start(&twin, TWO_RANKS).sample());
}

#[test]
fn a_kv_cache_that_fills_most_of_the_gpu_sends_no_bucket_through_the_host() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let config = read_json(twin.path("config.json"));
    let sizes = ["num_hidden_layers", "num_key_value_heads", "head_dim"];
    let token_bytes =
        2 * 2 * sizes.map(|key| config[key].as_u64().unwrap()).iter().product::<u64>();
    let [memory, tokens] = [256 << 20, (200 << 20) / token_bytes].map(|size| size.to_string());
    let flags = ["--max-total-tokens", &tokens, "--mem-fraction-static", "0.95"];
    let served = CountedServer::start_with(&twin, &flags, &[("EMULATOR_MEMORY", &memory)]);
    let weights = train(&twin);
    assert_stayed_on_gpu(&sync_weights(&served, &weights), &weights);
}

#[test]
fn fused_experts_are_split_on_the_gpu_and_an_untied_head_is_refused_there() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3-moe");
    let served = CountedServer::start(&twin, &[]);
    let weights = train(&twin);
    let mut fused = Document { json: Value::Null, tensors: Default::default() };
    for (name, (dtype, shape, bytes)) in &weights.tensors {
        let Some((layer, expert)) = name.split_once(".experts.") else {
            fused.tensors.insert(name.clone(), (*dtype, shape.clone(), bytes.clone()));
            continue;
        };
        let (part, parts) =
            if expert.contains("down") { ("down_proj", 1) } else { ("gate_up_proj", 2) };
        let empty = (*dtype, vec![0, parts * shape[0], shape[1]], Vec::new());
        let (_, shape, all) =
            fused.tensors.entry(format!("{layer}.experts.{part}")).or_insert(empty);
        shape[0] += usize::from(!expert.contains("up_proj"));
        all.extend_from_slice(bytes);
    }
    let traffic = served.count(|| drop(served.post(UPDATE, &Bucket::of(0, &fused).fields())));
    assert_stayed_on_gpu(&traffic, &weights);
    assert_eq!(served.sample(), CountedServer::start(&twin, &[]).sample());

    let twin = Twin::new("qwen2.5");
    let served = CountedServer::start(&twin, &[]);
    let (before, mut weights) = (served.sample(), train(&twin));
    *weights.tensors.get_mut("lm_head.weight").unwrap().2.last_mut().unwrap() ^= 0x80;
    let reply = served.server.post(UPDATE, &Bucket::of(0, &weights).fields());
    assert!(String::from_utf8(reply).unwrap().contains("tie_word_embeddings is true"));
    assert_eq!(served.sample(), before);
}

#[test]
fn only_the_offloaded_weights_of_a_bucket_go_to_the_host() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let served = CountedServer::start(&twin, &["--offload", "text-encoders"]);
    let weights = Document::parse(&crate::lifecycle::mutate(&twin));
    let traffic = served.count(|| drop(served.post(UPDATE, &Bucket::of(0, &weights).fields())));
    assert_eq!((traffic.uploaded_bytes, traffic.downloaded_bytes), (0, 2 * 20 * 24 + 2 * 8));
    assert_eq!(served.sample(), CountedServer::start(&twin, &[]).sample());
}

/// An adapter of rank 3 on the attention layers of the denoiser or the language model.
fn adapter(twin: &Twin, size: f32, alpha: f64) -> Document {
    let weights = twin.all_weights();
    let mut layers = linears(&weights);
    layers.retain(|(name, _)| name.contains("attn.") && !name.starts_with("text_encoder"));
    let json = json!({"peft_config": {"r": 3, "lora_alpha": alpha}});
    Document { json, ..Document::open(twin.adapter("policy", &layers, size)) }
}

fn share_adapter(served: &CountedServer, route: &str, adapter: &Document) -> Value {
    let bucket = Bucket::of(0, adapter);
    served.call("PUT", route, merged(bucket.fields(), adapter.json.clone()).to_string().as_bytes())
}

fn adapters(model: &'static str, flags: &[&str]) {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new(model);
    let ungraphed =
        CountedServer::start(&twin, &[flags, &["--enable-lora", "--disable-cuda-graph"]].concat());
    let expected = |adapter: &Document| {
        ungraphed.server.send("DELETE", POLICY, b"");
        ungraphed.call("PUT", POLICY, &adapter.bytes());
        ungraphed.sample()
    };
    let served = CountedServer::start(&twin, &[flags, &["--enable-lora"]].concat());
    let sync = |adapter: &Document| {
        let mut reply = Value::Null;
        assert_stayed_on_gpu(
            &served.count(|| reply = share_adapter(&served, POLICY, adapter)),
            adapter,
        );
        let mut hasher = Sha256::new();
        for (module, info) in reply["modules"].as_object().unwrap() {
            hasher.update(module);
            hasher.update((info["scale"].as_f64().unwrap() as f32).to_le_bytes());
            let layer = module.trim_start_matches("language_model.");
            for half in ['A', 'B'] {
                hasher.update(word_sums(adapter, &format!("{layer}.lora_{half}.weight")));
            }
        }
        assert_eq!(reply["checksum"], format!("{:x}", hasher.finalize()));
        assert_eq!(reply["checksum_kind"], "fingerprint");
    };
    let [first, second] = [0.1, 0.2].map(|size| adapter(&twin, size, 3.0));
    let [of_first, of_second] = [&first, &second].map(expected);
    assert_ne!(of_first, of_second);

    sync(&first);
    assert!(warm_up(&served) > 0);
    assert_eq!(sample_with_old_graphs(&served), of_first);
    sync(&second);
    assert_eq!(sample_with_old_graphs(&served), of_second);

    // Nor are graphs dropped for a sync from the host, or for another adapter.
    served.call("PUT", POLICY, &first.bytes());
    let json = merged(second.json.clone(), json!({"activate": false}));
    share_adapter(&served, "/v1/adapters/ema", &Document { json, tensors: second.tensors.clone() });
    assert_eq!(sample_with_old_graphs(&served), of_first);

    // A graph has the scales, and the addresses of whichever adapter had the slot.
    let rescaled = adapter(&twin, 0.1, 6.0);
    sync(&rescaled);
    assert_eq!(served.sample(), expected(&rescaled));
    served.call("DELETE", POLICY, b"");
    sync(&first);
    assert_eq!(served.sample(), of_first);

    served.sleep();
    sync(&second);
    served.wake();
    assert_eq!(served.sample(), of_second);
}

#[test]
fn a_denoisers_adapter_is_synced_on_the_gpu() {
    adapters("sd3.5-medium", &[]);
}

#[test]
fn a_language_models_adapter_is_synced_on_the_gpu() {
    adapters("qwen3", &[]);
}

#[test]
fn an_adapters_shards_reach_other_ranks_through_nccl() {
    adapters("qwen3", TWO_RANKS);
}

#[test]
fn a_layer_whose_halves_an_original_name_swaps_is_reordered_on_the_gpu() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let served = CountedServer::start(&twin, &["--enable-lora"]);
    let shape = &twin.all_weights().tensors["transformer.norm_out.linear.weight"].1;
    let layer = "diffusion_model.final_layer.adaLN_modulation.1.weight".to_owned();
    let json = json!({"peft_config": {"r": 3, "lora_alpha": 3}});
    let sent = Document { json, ..Document::open(twin.adapter("policy", &[(&layer, shape)], 0.5)) };
    let base = served.sample();
    share_adapter(&served, POLICY, &sent);
    let shared = served.sample();
    served.call("PUT", POLICY, &sent.bytes());
    assert!(shared != base && shared == served.sample());
}

#[test]
fn a_wrong_shared_adapter_is_refused_by_name_and_changes_nothing() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let served = CountedServer::start(&twin, &["--enable-lora"]);
    share_adapter(&served, POLICY, &adapter(&twin, 0.1, 3.0));
    let before = served.sample();
    let refusal = |fields: Value| {
        String::from_utf8(served.server.send("PUT", POLICY, fields.to_string().as_bytes())).unwrap()
    };
    let last = adapter(&twin, 0.2, 3.0).tensors.pop_last().unwrap();
    let (name, (_, shape, bytes)) = &last;
    let not_finite = (name.clone(), (Dtype::F32, shape.clone(), vec![0xff; bytes.len()]));
    let alpha = (name.replace("lora_B.weight", "alpha"), (Dtype::F32, vec![], vec![0; 4]));
    for ((name, tensor), cause) in
        [(not_finite, "holds NaN"), (alpha, "cannot come through cuda_ipc")]
    {
        let mut wrong = adapter(&twin, 0.2, 3.0);
        wrong.tensors.insert(name.clone(), tensor);
        let bucket = Bucket::of(0, &wrong);
        let reply = refusal(merged(bucket.fields(), wrong.json));
        assert!(reply.contains(&format!("{name} {cause}")), "{reply}");
    }
    assert!(refusal(json!({"peft_config": {}})).contains("JSON with cuda_ipc and a manifest"));
    assert_eq!(served.sample(), before);
}

/// Adding 1, −2 and 1 to three words in a row leaves their sum as it was.
#[test]
fn no_cached_prefix_outlives_an_adapter_whose_successor_has_the_same_fingerprint() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let served = CountedServer::start(&twin, &["--enable-lora"]);
    let mut checksums = Vec::new();
    let cached_tokens = || {
        let request = json!({"input_ids": vec![3; 70], "sampling_params": {"max_new_tokens": 1}});
        served.post("/generate", &request)["meta_info"]["cached_tokens"].clone()
    };
    for values in [[0x3e80_u32; 3], [0x3e81, 0x3e7e, 0x3e81]] {
        let mut sent = adapter(&twin, 0.1, 3.0);
        let (_, _, bytes) = sent.tensors.values_mut().next().unwrap();
        bytes[..12].copy_from_slice(values.map(|word| (word << 16).to_le_bytes()).as_flattened());
        checksums.push(share_adapter(&served, POLICY, &sent)["checksum"].clone());
        assert_eq!([cached_tokens(), cached_tokens()], [0, 69]);
    }
    assert_eq!(checksums[0], checksums[1]);
}
