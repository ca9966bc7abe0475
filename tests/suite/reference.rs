//! The answer is the reference's: the twins against what diffusers and PyTorch recorded.

use rollflow::{Engine, KernelChoice, Request, Trajectory};
use serde_json::Value;

use crate::support::*;
use crate::twin::{ENGINE, MODELS, Twin};

struct Records {
    requests: Value,
    tensors: Document,
}

impl Records {
    fn of(model: &str) -> Self {
        let path = |extension| in_repository(&format!("tests/records/twins/{model}.{extension}"));
        Self { requests: read_json(path("json")), tensors: Document::open(path("safetensors")) }
    }

    fn request(&self, case: &str) -> Request {
        let given = ["initial_latents", "step_noise"].into_iter();
        let given =
            given.filter_map(|name| Some((name, self.tensors.array(&format!("{case}.{name}"))?)));
        given.fold(request(&self.requests[case]), |request, (name, tensor)| {
            request.with_tensor(name, tensor)
        })
    }

    fn hold(&self, engine: &Engine, case: &str, tolerances: &[(&str, f32)]) -> Trajectory {
        let trajectory = engine.rollout(&self.request(case)).unwrap();
        for (name, tolerance) in tolerances {
            let key = format!("{case}.{name}");
            assert_close(
                trajectory.tensor(name).unwrap(),
                &self.tensors.array(&key).unwrap(),
                *tolerance,
                &key,
            );
        }
        trajectory
    }
}

#[test]
fn prompts_become_the_pixels_of_diffusers() {
    for model in MODELS {
        let (records, engine) = (Records::of(model), Twin::new(model).engine());
        for case in ["guided", "torch_seed", "plain", "skip_layers", "dpm2"] {
            records.hold(&engine, case, &[("pixels", 2e-4)]);
        }
    }
}

#[test]
fn the_reference_kernels_give_those_pixels_too() {
    let engine = Twin::medium().load(|options| options.kernels = KernelChoice::Reference).unwrap();
    let trajectory = Records::of("sd3.5-medium").hold(&engine, "guided", &[("pixels", 2e-4)]);
    assert_eq!(header(&trajectory)["engine"]["kernels"], "reference");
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
