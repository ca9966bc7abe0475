//! Updates, adapters and sleep, through the library and the commands.

use safetensors::Dtype;
use serde_json::json;

use crate::support::*;
use crate::twin::{ENGINE, Twin, linears};

const DENOISER: &str = "transformer/diffusion_pytorch_model.safetensors";

fn fields() -> serde_json::Value {
    json!({"steps": 2, "sde": {}, "pixel_dtype": "f32"})
}

fn with_lora(twin: &Twin) -> rollflow::Engine {
    twin.load(|own| own.enable_lora = true).unwrap()
}

#[test]
fn an_unchanged_sync_a_zero_adapter_and_a_hundred_loads_change_no_bit() {
    let (twin, expected) = (Twin::medium(), roll(&ENGINE, fields()));
    let (mut engine, weights) = (twin.engine(), twin.all_weights());
    engine.update_weights(&weights.bytes()).unwrap();
    assert_same_tensors(&roll(&engine, fields()), &expected);
    assert_eq!(header(&roll(&engine, fields()))["weight_version"], "1");

    let mut engine = with_lora(&twin);
    engine.load_adapter(&twin.adapter("zero", &linears(&weights), 0.0)).unwrap();
    assert_same_tensors(&roll(&engine, fields()), &expected);
    let (path, mut first) = (twin.adapter("policy", &linears(&weights), 0.1), None);
    for _ in 0..100 {
        engine.load_adapter(&path).unwrap();
        let adapted = roll(&engine, fields());
        assert_same_tensors(&adapted, first.get_or_insert(adapted.clone()));
        engine.unload_adapter("policy").unwrap();
    }
    assert_ne!(floats(&first.unwrap(), "pixels"), floats(&expected, "pixels"));
    assert_same_tensors(&roll(&engine, fields()), &expected);
    assert_eq!(engine.weight_version(), "201");
}

#[test]
fn a_mutated_weight_of_any_kind_gives_a_fresh_engines_bits() {
    let twin = Twin::medium();
    let mut engine = twin.engine();
    let mutated = [
        (DENOISER, "transformer_blocks.1.attn.to_k.weight"),
        (DENOISER, "transformer_blocks.0.norm1.linear.bias"),
        (DENOISER, "pos_embed.pos_embed"),
        (DENOISER, "context_embedder.weight"),
        ("text_encoder/model.safetensors", "text_projection.weight"),
        ("vae/diffusion_pytorch_model.safetensors", "decoder.conv_in.weight"),
    ];
    for (file, name) in mutated {
        let before = roll(&engine, fields());
        twin.edit_weights(file, |document| {
            negate(&mut document.tensors.get_mut(name).unwrap().2);
        });
        let (mut update, full_name) =
            (twin.all_weights(), format!("{}.{name}", file.split('/').next().unwrap()));
        update.tensors.retain(|own, _| *own == full_name);
        engine.update_weights(&update.bytes()).unwrap();
        let after = roll(&engine, fields());
        assert_ne!(floats(&after, "pixels"), floats(&before, "pixels"), "{name}");
        assert_same_tensors(&after, &roll(&twin.engine(), fields()));
    }
}

#[test]
fn each_linear_layer_alone_takes_an_adapter_and_replays_exactly() {
    let (twin, base) = (Twin::medium(), roll(&ENGINE, fields()));
    let (mut engine, weights) = (with_lora(&twin), twin.all_weights());
    let layers = linears(&weights);
    assert!(layers.len() > 110, "{}", layers.len());
    for layer in layers {
        let path = twin.adapter("one", &[layer], 0.5);
        engine.load_adapter(&path).unwrap();
        let adapted = roll(&engine, fields());
        // Nothing reads the last block's text, in diffusers either.
        let is_dead = layer.0.ends_with("blocks.3.attn.add_q_proj.weight");
        assert_eq!(floats(&adapted, "pixels") == floats(&base, "pixels"), is_dead, "{}", layer.0);
        let fresh = twin.load(|own| own.lora = vec![path]).unwrap();
        assert_same_tensors(&adapted, &roll(&fresh, fields()));
        assert_eq!(fresh.replay(&adapted).unwrap().drift().max, 0.0);
    }
}

#[test]
fn one_wrong_tensor_anywhere_refuses_the_whole_update() {
    let (twin, expected) = (Twin::medium(), roll(&ENGINE, fields()));
    let mut engine = twin.engine();
    type Spoil = fn(&mut (Dtype, Vec<usize>, Vec<u8>));
    let spoilers: [(Spoil, &str); 4] = [
        (
            |(.., bytes)| bytes.iter_mut().rev().take(2).for_each(|byte| *byte = 0xff),
            "NaN or infinity",
        ),
        (|(_, shape, _)| shape.push(1), "has shape"),
        (|(dtype, ..)| *dtype = Dtype::I16, "must be F32, BF16 or F16"),
        (
            |(dtype, _, bytes)| {
                (*dtype, *bytes) = (Dtype::F32, f32::MAX.to_le_bytes().repeat(bytes.len() / 2))
            },
            "too large",
        ),
    ];
    let mut update = twin.all_weights();

    update.tensors.values_mut().for_each(|(.., bytes)| bytes.fill(0));
    for (at, name) in update.tensors.clone().into_keys().enumerate() {
        let ((spoil, cause), whole) = (spoilers[at % 4], update.tensors[&name].clone());
        spoil(update.tensors.get_mut(&name).unwrap());
        let error = engine.update_weights(&update.bytes()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(&name), "{name}: {error}");
        update.tensors.insert(name, whole);
    }
    update.tensors.insert("transformer.stray".to_owned(), (Dtype::F32, vec![1], vec![0; 4]));
    assert_refused(engine.update_weights(&update.bytes()), "transformer.stray");
    assert_same_tensors(&roll(&engine, fields()), &expected);
    assert_eq!(engine.weight_version(), "0");
}

#[test]
fn an_adapter_lands_on_all_of_its_components_or_on_none() {
    let twin = Twin::medium();
    let weights = twin.all_weights();
    let path = twin.adapter("wide", &linears(&weights), 0.1);
    let names = |names: &str| Some(names.split(',').map(str::to_owned).collect());
    let without_t5 = twin.load(|own| {
        (own.enable_lora, own.components) =
            (true, names("transformer,text_encoder,text_encoder_2,vae"));
    });
    let narrowed = twin
        .load(|own| (own.enable_lora, own.lora_target_modules) = (true, names("to_q,attn.to_k")));
    for (engine, cause) in [
        (without_t5, "component: text_encoder_3.encoder"),
        (narrowed, "outside --lora-target-modules"),
    ] {
        let mut engine = engine.unwrap();
        let before = roll(&engine, fields());
        assert_refused(engine.load_adapter(&path), cause);
        assert_same_tensors(&roll(&engine, fields()), &before);
    }
    assert_refused(twin.load(|own| own.lora_target_modules = names("to_qq")), "`to_qq`");
    assert_refused(twin.engine().load_adapter(&path), "start it with --enable-lora");
    assert_refused(
        with_lora(&twin).update_weights(&weights.bytes()),
        "takes adapters, not full weights",
    );
}

#[test]
fn the_commands_stack_inspect_and_replay_adapters() {
    let (twin, shell) = (Twin::medium(), Shell::new());
    let weights = twin.all_weights();
    let [one, other] = ["one", "other"].map(|name| twin.adapter(name, &linears(&weights), 0.1));
    std::fs::write(
        shell.path("r.json"),
        r#"{"prompts": ["a"], "steps": 2, "width": 16, "height": 16, "sde": {}}"#,
    )
    .unwrap();
    shell.run(&format!(
        "rollout r.json -o t --model {} --lora {one}:0.5 --lora ema={other}",
        twin.folder()
    ));
    let used = &Document::open(shell.path("t")).json["request"]["lora"];
    assert_eq!(*used, json!([{"name": "one", "scale": 0.5}, {"name": "ema", "scale": 1.0}]));

    let replay =
        |flags: &str| shell.command(&format!("replay t --max-drift 0{flags}")).output().unwrap();
    succeeded(replay(&format!(" --lora {one} --lora ema={other}")));
    assert_fails(replay(&format!(" --lora {one}")), 1, "the largest drift");
    assert_fails(replay(""), 2, "adapters [one, ema]");
    assert_fails(replay(" --lora missing.safetensors"), 2, "is not a file, a folder or a hub id");
    assert_fails(
        replay(&format!(" --lora {one} --lora {one}")),
        2,
        "two adapters are called `one`",
    );
    let described: serde_json::Value =
        serde_json::from_str(&shell.run(&format!("inspect {one} --json"))).unwrap();
    assert_eq!(
        (&described["layers"], &described["ranks"]),
        (&json!(linears(&weights).len()), &json!([3]))
    );
}
