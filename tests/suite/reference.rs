//! The answer is the reference's: the twins against what diffusers and PyTorch recorded.

use rollflow::{KernelChoice, Trajectory};

use crate::support::*;
use crate::twin::{ENGINE, MODELS, Records, Twin};

#[test]
fn prompts_become_the_pixels_of_diffusers() {
    for model in MODELS {
        let (records, engine) = (Records::of(model), Twin::new(model).engine());
        println!("{model}");
        for case in records.pictures() {
            records.hold(&engine, case, &[("pixels", 2e-4)]);
        }
    }
}

#[test]
fn the_reference_kernels_give_those_pixels_too() {
    for model in MODELS {
        let engine =
            Twin::new(model).load(|options| options.kernels = KernelChoice::Reference).unwrap();
        let records = Records::of(model);
        for case in records.pictures() {
            let trajectory = records.hold(&engine, case, &[("pixels", 2e-4)]);
            assert_eq!(header(&trajectory)["engine"]["kernels"], "reference");
        }
    }
}

#[test]
fn stochastic_steps_follow_the_trainers_formulas() {
    let records = Records::of("sd3.5-medium");
    for rule in ["flow", "dance", "cps"] {
        let ours =
            records.hold(&ENGINE, rule, &[("latents", 2e-4), ("means", 2e-4), ("log_probs", 2e-6)]);

        // PyTorch's own trajectory, scored by our replay.
        let mut theirs = Document::of(&ours);
        for name in ["latents", "log_probs"] {
            theirs.tensors.insert(
                name.to_owned(),
                records.tensors.tensors[&format!("{rule}.{name}")].clone(),
            );
        }
        let replay = ENGINE.replay(&Trajectory::from_bytes(&theirs.bytes()).unwrap()).unwrap();
        assert!(replay.drift().max <= 2e-6, "{rule}: {:?}", replay.drift());
    }
}
