//! Running a step's evaluations. Each stage is a function of one sample's tensors, so that a GPU
//! can replay it as a graph.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Call, Work};

use super::budget::Batching;
use super::inputs::classes;
use crate::engine::Engine;
use crate::models::denoisers::{Moment, Prompt, Sample};

#[derive(Clone, Copy)]
pub struct Evaluation<'a> {
    pub latent: &'a Tensor,
    pub prompt: &'a Prompt,
    /// On the scale of 0 to 1000.
    pub timestep: f32,
    pub skipped_layers: &'a [usize],
}

pub struct Denoiser<'a> {
    pub engine: &'a Engine,
    pub batching: Batching,
}

impl Denoiser<'_> {
    /// Returns each evaluation's velocity.
    pub fn evaluate(&self, evaluations: &[Evaluation]) -> Result<Vec<Tensor>> {
        let steerings = self.steer(evaluations)?;
        let mut velocities = Vec::new();
        for (skipped, members) in classes(0..evaluations.len(), |at| evaluations[at].skipped_layers)
        {
            // Batches of equal size, so that the last is not a small and wasteful one.
            let batches = members.len().div_ceil(self.batching.size);
            for batch in members.chunks(members.len().div_ceil(batches)) {
                let call = |&at: &usize| {
                    let Evaluation { latent, prompt, .. } = evaluations[at];
                    Call {
                        tensors: vec![latent.clone(), prompt.text.clone(), steerings[at].clone()],
                        settings: [&[prompt.last_repeats], skipped].concat(),
                    }
                };
                let calls: Vec<Call> = batch.iter().map(call).collect();
                velocities.extend(batch.iter().copied().zip(self.predict(&calls, skipped)?));
            }
        }
        Ok(in_order(velocities))
    }

    /// Returns each evaluation's modulations, computed once for each prompt and timestep.
    fn steer(&self, evaluations: &[Evaluation]) -> Result<Vec<Tensor>> {
        let Engine { pipeline, kernels, .. } = self.engine;
        let moment = |at: usize| {
            (std::ptr::from_ref(evaluations[at].prompt), evaluations[at].timestep.to_bits())
        };
        let moments = classes(0..evaluations.len(), moment);
        let call = |(_, members): &(_, Vec<usize>)| {
            let Evaluation { prompt, timestep, .. } = evaluations[members[0]];
            let time = kernels.upload(&pipeline.time_features(timestep)?)?;
            Ok(Call { tensors: vec![prompt.pooled.clone(), time], settings: Vec::new() })
        };
        let calls = moments.iter().map(call).collect::<Result<Vec<_>>>()?;
        let steerings = kernels.each_sample(self.work("steer"), &calls, &|calls| {
            let moments = calls
                .iter()
                .map(|call| Moment { pooled: &call.tensors[0], time: &call.tensors[1] });
            pipeline.steer(self.engine.pass(), &moments.collect::<Vec<_>>())
        })?;
        let dealt = moments.into_iter().zip(steerings).flat_map(|((_, members), steering)| {
            members.into_iter().map(move |at| (at, steering.clone()))
        });
        Ok(in_order(dealt.collect()))
    }

    fn predict(&self, calls: &[Call], skipped_layers: &[usize]) -> Result<Vec<Tensor>> {
        self.engine.kernels.each_sample(self.work("predict"), calls, &|calls| {
            let samples = calls.iter().map(|Call { tensors, settings }| Sample {
                latent: &tensors[0],
                text: &tensors[1],
                steering: &tensors[2],
                last_repeats: settings[0],
            });
            let samples: Vec<Sample> = samples.collect();
            self.engine.pipeline.predict(self.engine.pass(), &samples, skipped_layers)
        })
    }

    fn work(&self, name: &'static str) -> Work {
        Work { name, graphs: self.engine.cuda_graphs, lanes: self.batching.lanes }
    }
}

fn in_order(mut numbered: Vec<(usize, Tensor)>) -> Vec<Tensor> {
    numbered.sort_by_key(|(at, _)| *at);
    numbered.into_iter().map(|(_, tensor)| tensor).collect()
}
