//! Quantized weights, streamed blocks and the adapters that need more than a LoRA pair.

use std::process::Command;

use rollflow::{Device, EngineOptions, Offload, Quantization};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::gpu::{Emulator, USED, gpu};
use crate::ipc::Bucket;
use crate::support::*;
use crate::syncs::train;
use crate::traffic::CountedServer;
use crate::twin::Twin;

/// A LoKr on the first layer and a DoRA, by row and by column, on the next two.
fn exotic_adapter(twin: &Twin, layers: [&str; 3]) -> String {
    let weights = twin.all_weights();
    let shape = |layer: &str| weights.tensors[&format!("{layer}.weight")].1.clone();
    let [lokr, by_row, by_column] = layers.map(shape);
    let tensors = [
        (0, "lokr_w1", [2, 4], 0.0),
        (0, "lokr_w2", [lokr[0] / 2, lokr[1] / 4], 0.0),
        (1, "lora_down.weight", [3, by_row[1]], 0.0),
        (1, "lora_up.weight", [by_row[0], 3], 0.0),
        (1, "dora_scale", [by_row[0], 1], 1.0),
        (2, "lora_down.weight", [3, by_column[1]], 0.0),
        (2, "lora_up.weight", [by_column[0], 3], 0.0),
        (2, "dora_scale", [1, by_column[1]], 1.0),
    ];
    let tensors = tensors.map(|(layer, ending, [rows, columns], centre)| {
        let values = (0..rows * columns).map(|at| centre + 0.3 * (at as f32 * 1.7).sin());
        let bytes = values.flat_map(f32::to_le_bytes).collect();
        (format!("{}.{ending}", layers[layer]), (Dtype::F32, vec![rows, columns], bytes))
    });
    let path = twin.path("exotic.safetensors");
    std::fs::write(&path, Document { json: Value::Null, tensors: tensors.into() }.bytes()).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn a_quantized_language_model_with_lokr_and_dora_is_close_to_the_cpus() {
    let Some(_lock) = gpu() else { return };
    let twin = Twin::new("qwen3-moe");
    let layers = ["0.self_attn.v_proj", "0.mlp.gate_proj", "1.self_attn.o_proj"];
    let adapter = exotic_adapter(
        &twin,
        layers.map(|layer| format!("model.layers.{layer}")).each_ref().map(String::as_str),
    );
    let load = |device, lora: &[String]| {
        let change = |options: &mut EngineOptions| {
            (options.device, options.quantization) = (device, Some(Quantization::Fp8));
            options.lora = lora.to_vec();
        };
        twin.load(change).unwrap()
    };
    let lora = [adapter];
    let gpu = load(Device::Cuda(0), &lora);
    // The prompt's rows widen the weights first, and each token's widen them inside the GEMM.
    let fields = json!({"input_ids": [vec![3; 70], vec![9, 4]], "max_new_tokens": 6, "seed": 0});
    let trajectory = gpu.rollout(&request(&fields)).unwrap();
    assert_eq!(gpu.replay(&trajectory).unwrap().drift().max, 0.0);
    let mean = load(Device::Cpu, &lora).replay(&trajectory).unwrap().drift().mean;
    assert!(mean <= 5e-2, "{mean}");
    let plain = load(Device::Cpu, &[]).rollout(&request(&fields)).unwrap();
    assert_ne!(plain.tensor("tokens"), trajectory.tensor("tokens"));
}

#[test]
fn quantized_weights_have_the_same_bits_after_sleep_and_after_a_sync_on_two_ranks() {
    let Some(_emulator) = Emulator::find() else { return };
    for sleep_to in ["auto", "disk"] {
        let twin = Twin::new("qwen3");
        let flags = ["--quantization", "int8", "--tp-size", "2", "--sleep-to", sleep_to];
        let served = CountedServer::start(&twin, &flags);
        let before = served.sample();
        served.sleep();
        served.wake();
        assert_eq!(served.sample(), before);
        served.post("/update_weights_from_tensor", &Bucket::of(0, &train(&twin)).fields());
        let synced = served.sample();
        assert_ne!(synced, before);
        assert_eq!(CountedServer::start(&twin, &flags[..2]).sample(), synced);
    }
}

#[test]
fn streamed_blocks_change_no_bit_through_a_sync_and_a_sleep() {
    let Some(emulator) = Emulator::find() else { return };
    for (model, quantization) in
        [("flux.1-dev", Some(Quantization::Fp8)), ("wan2.2-t2v-a14b", None)]
    {
        let twin = Twin::new(model);
        let engines = [Offload::TextEncoders, Offload::Layers].map(|offload| {
            let before = emulator.read(USED);
            let engine = twin
                .load(|options| (options.offload, options.quantization) = (offload, quantization));
            (engine.unwrap(), emulator.read(USED) - before)
        });
        assert!(engines[1].1 < engines[0].1);
        let update = train(&twin).bytes();
        let [expected, streamed] = engines.map(|(mut engine, _)| {
            let fields = json!({"steps": 3, "cfg_scale": 1, "width": 16, "frames": 1, "sde": {}, "outputs": []});
            let first = twin.roll(&engine, fields.clone());
            engine.update_weights(&update).unwrap();
            let synced = twin.roll(&engine, fields);
            engine.sleep().unwrap();
            engine.wake().unwrap();
            assert_eq!(engine.replay(&synced).unwrap().drift().max, 0.0);
            [first, synced]
        });
        assert_ne!(expected[0].tensor("latents"), expected[1].tensor("latents"));
        streamed.iter().zip(&expected).for_each(|(got, want)| assert_same_tensors(got, want));
    }
}

/// The plan for the weights and the request's estimate both come before any weight is looked for.
#[test]
fn the_largest_models_and_their_default_requests_are_accepted_for_24_gb() {
    let Some(_emulator) = Emulator::find() else { return };
    let models = [
        ("flux.1-dev", ["layers", "none"]),
        ("qwen-image", ["layers", "text-encoders"]),
        ("wan2.2-t2v-a14b", ["layers", "idle-expert"]),
    ];
    for (model, chosen) in models {
        let twin = Twin::new(model);
        for file in read_json(twin.path("weights.json")).as_object().unwrap().keys() {
            std::fs::remove_file(twin.path(file)).unwrap();
        }
        let files =
            read_json(in_repository(&format!("tests/records/published/{model}/files.json")));
        for (file, json) in files.as_object().unwrap() {
            std::fs::write(twin.path(file), json.to_string()).unwrap();
        }
        let generate = |flags: &[&str]| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_rollflow"));
            command.args(["generate", "a cat", "--model", twin.folder()]).args(flags);
            let output =
                command.env("EMULATOR_MEMORY", "24000000000").current_dir(twin.folder()).output();
            String::from_utf8(output.unwrap().stderr).unwrap()
        };
        for (quantization, offload) in ["none", "fp8"].into_iter().zip(chosen) {
            let log = generate(&["--quantization", quantization]);
            assert!(log.contains("has no text_encoder/model.safetensors"), "{model}: {log}");
            assert!(log.contains(&format!("offload={offload}")), "{model}: {log}");
        }
        assert!(generate(&["--offload", "text-encoders"]).contains("offload layers would"));
    }
}
