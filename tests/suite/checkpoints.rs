//! Loading checkpoints, sound and broken.

use std::fs;
use std::io::Write;

use rollflow::{ErrorKind, Precision};
use safetensors::Dtype;
use serde_json::json;

use crate::support::*;
use crate::twin::{ENGINE, Twin, encode};

const TRANSFORMER: &str = "transformer/diffusion_pytorch_model.safetensors";
const WEIGHT: &str = "transformer_blocks.1.attn.to_q.weight";

fn set_first_value(twin: &Twin, name: &str, value: f32) {
    twin.edit_weights(TRANSFORMER, |file| {
        file.tensors.get_mut(name).unwrap().2[..2].copy_from_slice(&encode(Dtype::BF16, [value]))
    });
}

#[test]
fn a_wrong_tensor_is_named() {
    type Damage = fn(&mut Document);
    let damages: [(Damage, &str); 4] = [
        (|file| drop(file.tensors.remove(WEIGHT)), "to_q.weight is missing"),
        (
            |file| file.tensors.get_mut(WEIGHT).unwrap().1 = vec![18, 72],
            "to_q.weight has shape [18, 72]",
        ),
        (|file| file.tensors.get_mut(WEIGHT).unwrap().0 = Dtype::I16, "to_q.weight is I16"),
        (
            |file| drop(file.tensors.insert("spare.weight".into(), file.tensors[WEIGHT].clone())),
            "spare.weight has no place",
        ),
    ];
    for (damage, expected) in damages {
        let twin = Twin::medium();
        twin.edit_weights(TRANSFORMER, damage);
        assert_refused(twin.load(|_| {}), expected);
    }
}

#[test]
fn weights_that_are_not_finite_are_named() {
    for name in [WEIGHT, "proj_out.bias", "pos_embed.pos_embed"] {
        let twin = Twin::medium();
        set_first_value(&twin, name, f32::NAN);
        assert_refused(twin.load(|_| {}), &format!("transformer.{name} holds NaN"));
        set_first_value(&twin, name, 1e6);
        assert_refused(
            twin.load(|options| options.dtype = Some(Precision::F16)),
            "too large for f16",
        );
    }
}

#[test]
fn a_broken_shard_is_named() {
    let (twin, shard) = (Twin::medium(), "text_encoder_3/model-00002-of-00002.safetensors");
    let whole = fs::read(twin.path(shard)).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        fs::write(twin.path(shard), &whole[..length]).unwrap();
        assert_refused(twin.load(|_| {}), &format!("{shard} is truncated"));
    }
    fs::write(twin.path(shard), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(twin.load(|_| {}), "git lfs pull");
    fs::remove_file(twin.path(shard)).unwrap();
    assert_refused(twin.load(|_| {}), &format!("has no {shard}"));
    twin.edit_json(
        "text_encoder_3/model.safetensors.index.json",
        "weight_map",
        json!({"a": "../vae/x"}),
    );
    assert_refused(twin.load(|_| {}), "outside its folder");
}

#[test]
fn a_configuration_that_we_cannot_follow_is_refused() {
    let edits = [
        (
            "model_index.json",
            "_class_name",
            json!("KandinskyPipeline"),
            "KandinskyPipeline is not supported",
        ),
        ("transformer/config.json", "qk_norm", json!("layer_norm"), "qk_norm"),
        ("transformer/config.json", "num_layers", json!(1u64 << 40), "num_layers"),
        ("transformer/config.json", "patch_size", json!(0), "patch_size"),
        ("scheduler/scheduler_config.json", "invert_sigmas", json!(true), "invert_sigmas"),
        ("vae/config.json", "block_out_channels", json!([]), "block_out_channels"),
        ("text_encoder/config.json", "num_attention_heads", json!(5), "5 heads"),
    ];
    for (file, key, value, expected) in edits {
        let twin = Twin::medium();
        twin.edit_json(file, key, value);
        assert_refused(twin.load(|_| {}), expected);
    }
    assert_refused(
        Twin::medium().load(|options| options.components = Some(vec!["unet".into()])),
        "no component `unet`",
    );
}

#[test]
fn other_spellings_of_the_same_weights_give_the_same_bits() {
    let twin = Twin::medium();
    let rename = |file: &str, from: &str, to: &str| {
        twin.edit_weights(file, |file| {
            file.tensors = std::mem::take(&mut file.tensors)
                .into_iter()
                .map(|(name, tensor)| (name.replace(from, to), tensor))
                .collect();
        });
    };
    rename("text_encoder/model.safetensors", "text_model.", "");
    rename("text_encoder_3/model-00001-of-00002.safetensors", "shared.", "encoder.embed_tokens.");
    twin.edit_weights("text_encoder_2/model.safetensors", |file| {
        file.tensors.insert(
            "text_model.embeddings.position_ids".into(),
            (Dtype::I64, vec![1, 77], vec![0; 77 * 8]),
        );
    });
    assert_same_tensors(&roll(&twin.engine(), json!({})), &roll(&ENGINE, json!({})));
}

#[test]
fn a_single_file_wins_over_a_stale_index_as_in_transformers() {
    let twin = Twin::medium();
    let shards = [1, 2].map(|number| {
        twin.path(&format!("text_encoder_3/model-0000{number}-of-00002.safetensors"))
    });
    let tensors = shards.iter().flat_map(|shard| Document::open(shard).tensors).collect();
    fs::write(
        twin.path("text_encoder_3/model.safetensors"),
        Document { json: json!(null), tensors }.bytes(),
    )
    .unwrap();
    fs::remove_file(&shards[0]).unwrap();
    assert_same_tensors(&roll(&twin.engine(), json!({})), &roll(&ENGINE, json!({})));
}

#[test]
fn overwriting_the_checkpoint_does_not_touch_a_running_engine() {
    let twin = Twin::medium();
    let engine = twin.engine();
    for file in read_json(twin.path("weights.json")).as_object().unwrap().keys() {
        fs::write(twin.path(file), "overwritten in place").unwrap();
    }
    assert_same_tensors(&roll(&engine, json!({})), &roll(&ENGINE, json!({})));
}

#[test]
fn a_replay_refuses_other_text_encoders() {
    let without_t5 = ["transformer", "text_encoder", "text_encoder_2"].map(String::from).to_vec();
    let engine = Twin::medium().load(|options| options.components = Some(without_t5)).unwrap();
    let trajectory = roll(&engine, json!({"sde": {}, "outputs": []}));
    assert_refused(ENGINE.replay(&trajectory), "were encoded by [text_encoder, text_encoder_2]");
}

#[test]
fn a_model_too_large_for_memory_is_refused_before_it_is_read() {
    // A sparse file with half a terabyte of MLP weights, which `--dtype f32` would double.
    const WIDE: u64 = 1 << 20;
    let (twin, file) = (Twin::medium(), "text_encoder/model.safetensors");
    for key in ["hidden_size", "intermediate_size"] {
        twin.edit_json(
            "text_encoder/config.json",
            key,
            json!(if key == "hidden_size" { WIDE / 16 } else { WIDE }),
        );
    }
    let (mut header, mut end) = (json!({}), 0);
    for (name, (_, shape, _)) in Document::open(twin.path(file)).tensors {
        let shape: Vec<u64> = shape
            .iter()
            .map(|&axis| match axis {
                24 => WIDE / 16,
                48 => WIDE,
                _ => axis as u64,
            })
            .collect();
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        header[name] = json!({"dtype": "F16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = header.to_string();
    let mut sparse = fs::File::create(twin.path(file)).unwrap();
    sparse.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    sparse.set_len(8 + header.len() as u64 + end).unwrap();

    let loaded = twin.load(|options| {
        options.components = Some(vec!["transformer".into(), "text_encoder".into()]);
        options.dtype = Some(Precision::F32);
    });
    let error = loaded.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
}

#[test]
fn an_empty_merges_file_is_named() {
    for (model, file) in [("qwen3", "merges.txt"), ("sd3-medium", "tokenizer_2/merges.txt")] {
        let twin = Twin::new(model);
        for text in ["", "#version: 0.2\n"] {
            fs::write(twin.path(file), text).unwrap();
            assert_refused(twin.load(|_| {}), &format!("{file} has no merges"));
        }
    }
}

#[test]
fn a_variant_is_found_under_each_name_that_its_index_has_had() {
    let twin = Twin::new("sd3.5-large");
    let before = roll(&twin.engine(), json!({}));
    let path = |ending: &str| twin.path(&format!("transformer/diffusion_pytorch_model.{ending}"));
    let endings = [
        "safetensors.index.json",
        "safetensors.index.ema.json",
        "safetensors.bf16.index.json",
        "non_ema.safetensors.index.json",
    ];
    for pair in endings.windows(2) {
        fs::rename(path(pair[0]), path(pair[1])).unwrap();
        assert_same_tensors(&roll(&twin.engine(), json!({})), &before);
    }
    fs::copy(path(endings[3]), path(endings[1])).unwrap();
    assert_refused(twin.load(|_| {}), "only as the variants .ema, .non_ema");
}

#[test]
fn a_tied_weight_may_be_stored_under_either_name_but_not_as_two_values() {
    let twin = Twin::new("qwen2.5");
    let write = || {
        let fields = json!({"prompts": ["a red circle"], "max_new_tokens": 3, "seed": 1});
        twin.engine().rollout(&request(&fields)).unwrap()
    };
    let before = write();
    twin.edit_weights("model.safetensors", |file| {
        let table = file.tensors.remove("model.embed_tokens.weight").unwrap();
        file.tensors.insert("lm_head.weight".into(), table);
    });
    assert_same_tensors(&write(), &before);

    let twin = Twin::new("flux.1-dev");
    twin.edit_weights("text_encoder_2/model.safetensors", |file| {
        let mut table = file.tensors["shared.weight"].clone();
        negate(&mut table.2);
        file.tensors.insert("encoder.embed_tokens.weight".into(), table);
    });
    assert_refused(twin.load(|_| {}), "encoder.embed_tokens.weight differs from shared.weight");
}

#[test]
fn an_adapter_that_transformers_would_apply_is_not_passed_over() {
    let twin = Twin::new("qwen3");
    fs::write(twin.path("adapter_config.json"), "{}").unwrap();
    assert_refused(twin.load(|_| {}), "adapter_config.json is an adapter");
}

#[test]
fn a_damaged_tokenizer_json_is_named() {
    let (twin, file) = (Twin::new("wan2.1-1.3b"), "tokenizer/tokenizer.json");
    twin.edit_json(
        file,
        "normalizer",
        json!({"type": "Precompiled", "precompiled_charsmap": null}),
    );
    assert_refused(twin.load(|_| {}), &format!("{file} is not a usable tokenizer"));

    twin.edit_json(file, "normalizer", json!(null));
    twin.edit_json("model_index.json", "tokenizer", json!(["transformers", "TokenizersBackend"]));
    let mut template = read_json(twin.path(file))["post_processor"].take();
    template["special_tokens"] = json!({});
    twin.edit_json(file, "post_processor", template);
    assert_refused(twin.load(|_| {}), "post_processor has nothing to put for");
}
