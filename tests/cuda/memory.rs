//! Running out of GPU memory, and offloading.

use rollflow::{ErrorKind, Offload};
use serde_json::json;

use crate::gpu::{Emulator, USED};
use crate::support::*;
use crate::twin::Twin;

#[test]
fn running_out_anywhere_fails_that_request_alone() {
    let Some(emulator) = Emulator::find() else { return };
    let twin = Twin::new("sd3-medium");
    let request = small(json!({"steps": 2, "cfg_scale": 1, "sde": {}, "width": 16}));
    let expected = twin.engine().rollout(&request).unwrap();
    let mut failures = 0;
    // A new engine each time, so that encoding, first runs and captures all get their turn.
    for allowed in (0..).step_by(47) {
        let engine = twin.engine();
        emulator.set(c"emulator_refuse_allocations_after", allowed);
        let result = engine.rollout(&request);
        emulator.set(c"emulator_refuse_allocations_after", usize::MAX);
        let Err(error) = result else { break };
        failures += 1;
        assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
        assert!(
            error.to_string().contains("tensor of shape [")
                && error.to_string().ends_with("GiB is free")
        );
        assert_same_tensors(&engine.rollout(&request).unwrap(), &expected);
    }
    assert!(failures >= 10, "{failures}");
    assert_eq!(emulator.read(USED), 0);
}

#[test]
fn a_request_that_cannot_fit_is_refused_before_it_starts() {
    let Some(emulator) = Emulator::find() else { return };
    let engine = Twin::medium().engine();
    emulator.set(c"emulator_set_memory", emulator.read(USED) + (1 << 20));
    let large = small(json!({"width": 192, "height": 192}));
    assert_refused(engine.rollout(&large), "of GPU memory but 1.00 MiB is available");
    assert_eq!(roll(&engine, json!({})).rows(), 1);
}

#[test]
fn a_request_that_has_room_for_one_sample_at_a_time_runs() {
    let Some(emulator) = Emulator::find() else { return };
    let engine = Twin::medium().engine();
    let fields = json!({"samples_per_prompt": 2, "steps": 2, "outputs": []});
    let expected = roll(&engine, fields.clone());
    // A forward pass is estimated at 55 KiB.
    emulator.set(c"emulator_set_memory", emulator.read(USED) + (100 << 10));
    assert_same_tensors(&roll(&engine, fields), &expected);
}

#[test]
fn text_encoders_stay_on_the_host_when_they_must_and_change_no_bit() {
    let Some(emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let load = |offload| twin.load(|options| options.offload = offload);
    let run = |offload| {
        let engine = load(offload).unwrap();
        (emulator.read(USED), roll(&engine, json!({"outputs": ["conditions"]})))
    };
    let ((whole, expected), (lean, offloaded)) = (run(Offload::Auto), run(Offload::TextEncoders));
    assert!(lean < whole);
    assert_same_tensors(&offloaded, &expected);

    // The weights would fit, but no image beside them.
    emulator.set(c"emulator_set_memory", whole + 1);
    let engine = load(Offload::Auto).unwrap();
    assert_eq!(emulator.read(USED), lean);
    drop(engine);
    emulator.set(c"emulator_set_memory", whole - 1);
    assert_refused(load(Offload::None), "KiB of text encoders on the host");
    emulator.set(c"emulator_set_memory", lean - 1);
    assert_refused(load(Offload::TextEncoders), "offload layers would stream");
    assert!(load(Offload::Auto).is_ok());
    // Little more than cuBLASLt's workspace.
    emulator.set(c"emulator_set_memory", (32 << 20) + 4096);
    assert_refused(load(Offload::Auto), "too large even without");
}

#[test]
fn the_idle_expert_stays_on_the_host_and_changes_no_bit() {
    let Some(emulator) = Emulator::find() else { return };
    let twin = Twin::new("wan2.2-t2v-a14b");
    let run = |offload| {
        let mut engine = twin.load(|options| options.offload = offload).unwrap();
        let fields = json!({"steps": 4, "sde": {}, "outputs": []});
        let first = twin.roll(&engine, fields.clone());
        assert_eq!(engine.replay(&first).unwrap().drift().max, 0.0);
        let (used, mut update) = (emulator.read(USED), twin.all_weights());
        update.tensors.retain(|name, _| name.ends_with("proj_out.bias"));
        update.tensors.values_mut().for_each(|(.., bytes)| bytes.fill(0));
        engine.update_weights(&update.bytes()).unwrap();
        engine.sleep().unwrap();
        engine.wake().unwrap();
        (used, [first, twin.roll(&engine, fields)])
    };
    let ((both, expected), (one, offloaded)) =
        (run(Offload::TextEncoders), run(Offload::IdleExpert));
    assert!(one < both, "{one} {both}");
    assert_ne!(expected[0].tensor("latents"), expected[1].tensor("latents"));
    offloaded.iter().zip(&expected).for_each(|(got, want)| assert_same_tensors(got, want));
}
