//! A denoiser's stages, as every rank runs them. Each is a function of its calls, one for each
//! sample, so that a GPU can replay it as a graph and another rank can be sent it.

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Call, Work};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::experts::Seat;
use crate::engine::ranks::{Among, Duty};
use crate::error::Computed;
use crate::layers::ForwardContext;
use crate::models::denoisers::{
    Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens,
};
use crate::parallel::Axis;
use crate::weights::LoraStack;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stage {
    pub expert: usize,
    pub action: Action,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    /// The one call has the named conditions, then any pictures.
    Prepare {
        names: Vec<String>,
        latent_shape: Vec<usize>,
    },
    Steer {
        lanes: usize,
    },
    Predict {
        lanes: usize,
        skipped: Vec<usize>,
        stops_at_head: bool,
    },
    /// This and the next take one call.
    Signal,
    /// Its last tensor is the blocks' output, or what they would add. It returns the velocity, and
    /// what the blocks were given.
    Finish {
        is_residual: bool,
    },
}

/// A call's settings end with its adapters, so that they are part of a graph's key.
pub fn call(tensors: Vec<Tensor>, key: impl IntoIterator<Item = usize>, stack: &LoraStack) -> Call {
    let mut settings: Vec<usize> = key.into_iter().chain(stack.words()).collect();
    settings.push(stack.words().count());
    Call { tensors, settings }
}

fn stacks(calls: &[Call]) -> Vec<LoraStack> {
    let stack = |Call { settings, .. }: &Call| {
        let end = settings.len() - 1;
        LoraStack::from_words(&settings[end - settings[end]..end])
    };
    calls.iter().map(stack).collect()
}

/// For calls that have a latent, a steering and a prompt, whose outline starts their key.
fn with_samples<T>(
    seat: &Seat,
    calls: &[Call],
    work: impl FnOnce(&dyn Denoiser, ForwardContext, &[Sample]) -> Result<T>,
) -> Result<T> {
    let prompts: Vec<PreparedPrompt> = calls
        .iter()
        .map(|call| PreparedPrompt::from_tensors(&call.settings, &call.tensors[2..]))
        .collect();
    let samples = calls.iter().zip(&prompts).map(|(call, prompt)| Sample {
        latent: &call.tensors[0],
        modulation: &call.tensors[1],
        prompt,
    });
    work(seat.denoiser, seat.pass(&stacks(calls)), &samples.collect::<Vec<_>>())
}

/// Runs [`Action::Prepare`] on the ranks that it needs.
pub fn prepare(
    engine: &Engine,
    expert: usize,
    stack: &LoraStack,
    (conditions, pictures): (&Conditions, &[Tensor]),
    latent_shape: &[usize],
) -> crate::Result<PreparedPrompt> {
    let duty = || {
        let names = conditions.keys().map(ToString::to_string).collect();
        let action = Action::Prepare { names, latent_shape: latent_shape.to_vec() };
        Duty::Denoise(Stage { expert, action })
    };
    let calls = [call(conditions.values().chain(pictures).cloned().collect(), [], stack)];
    engine.together(Among::FirstGroup, duty, &calls, || {
        let (seat, stacks) = (engine.seat(expert).computed()?, std::slice::from_ref(stack));
        seat.denoiser.prepare(seat.pass(stacks), conditions, pictures, latent_shape).computed()
    })
}

impl Stage {
    /// Runs it on the ranks that it needs.
    pub fn lead(self, engine: &Engine, calls: &[Call]) -> crate::Result<Vec<Tensor>> {
        let is_heavy = matches!(self.action, Action::Predict { .. });
        let among = if is_heavy { Among::All } else { Among::FirstGroup };
        let duty = || Duty::Denoise(self.clone());
        engine.together(among, duty, calls, || self.run(engine, calls).computed())
    }

    pub fn follow(&self, engine: &Engine, calls: &[Call]) -> crate::Result<()> {
        self.run(engine, calls).map(drop).computed()
    }

    fn run(&self, engine: &Engine, calls: &[Call]) -> Result<Vec<Tensor>> {
        let (seat, kernels, graphs) =
            (engine.seat(self.expert)?, engine.kernels(), engine.uses_graphs());
        match self.action {
            Action::Prepare { ref names, ref latent_shape } => {
                let (given, pictures) = calls[0].tensors.split_at(names.len());
                let conditions = engine.pipeline().conditions.iter().filter_map(|&(name, _)| {
                    Some((name, given[names.iter().position(|own| own == name)?].clone()))
                });
                seat.denoiser.prepare(
                    seat.pass(&stacks(calls)),
                    &conditions.collect(),
                    pictures,
                    latent_shape,
                )?;
                Ok(Vec::new())
            }
            Action::Steer { lanes } => {
                kernels.each_sample(Work { name: "steer", graphs, lanes }, calls, &|calls| {
                    let moments = calls.iter().map(|Call { tensors, .. }| TimestepCondition {
                        time: &tensors[0],
                        pooled: tensors.get(1),
                    });
                    seat.denoiser
                        .modulation(seat.pass(&stacks(calls)), &moments.collect::<Vec<_>>())
                })
            }
            Action::Predict { lanes, ref skipped, stops_at_head } => {
                let body = |calls: &[Call]| {
                    with_samples(&seat, calls, |denoiser, pass, samples| {
                        let mut image = denoiser.embed(pass, samples)?;
                        in_parts(engine, pass, &mut image, |pass, image| {
                            denoiser.blocks(pass, samples, image, skipped)
                        })?;
                        let is_unheard =
                            engine.group(Axis::Sequence).is_some_and(|own| own.rank.index > 0);
                        match stops_at_head || is_unheard {
                            true => image.per_sample(),
                            false => denoiser.head(pass, samples, &image),
                        }
                    })
                };
                let work = Work { name: "predict", graphs, lanes };
                in_turns(engine, calls, |calls| kernels.each_sample(work, calls, &body))
            }
            Action::Signal => with_samples(&seat, calls, |denoiser, pass, samples| {
                Ok(vec![denoiser.teacache_input(pass, samples[0])?])
            }),
            Action::Finish { is_residual } => {
                with_samples(&seat, calls, |denoiser, pass, samples| {
                    let mut image = denoiser.embed(pass, samples)?;
                    let (embedded, given) =
                        (image.hidden, &calls[0].tensors[calls[0].tensors.len() - 1]);
                    image.hidden =
                        if is_residual { kernels.add(&embedded, given)? } else { given.clone() };
                    Ok(vec![denoiser.head(pass, samples, &image)?.swap_remove(0), embedded])
                })
            }
        }
    }
}

/// Under `sp_size`, each rank takes a run of every sample's tokens through the blocks.
fn in_parts(
    engine: &Engine,
    pass: ForwardContext,
    image: &mut Tokens,
    blocks: impl FnOnce(ForwardContext, &mut Tokens) -> Result<()>,
) -> Result<()> {
    let has_enough = |ranks| image.spans.iter().all(|own| own.rows.len() >= ranks);
    let Some(group) = engine.group(Axis::Sequence).filter(|own| has_enough(own.rank.size)) else {
        return blocks(pass, image);
    };
    let mut part = image.shard(pass, |tokens| group.rank.shard(tokens))?;
    blocks(pass.with_sequence_shard(), &mut part)?;
    let by_seat = group.all_to_all(vec![part.per_sample()?; group.rank.size])?;
    let in_order = (0..image.spans.len()).flat_map(|at| by_seat.iter().map(move |own| &own[at]));
    image.hidden = pass.kernels.concat(&in_order.collect::<Vec<_>>(), 0)?;
    Ok(())
}

/// Under `cfg_parallel`, two teams of ranks take every other call. A sample's two branches are
/// neighbours, and without guidance the samples themselves are divided.
fn in_turns(
    engine: &Engine,
    calls: &[Call],
    run: impl FnOnce(&[Call]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let Some(teams) = engine.group(Axis::Cfg) else { return run(calls) };
    let own: Vec<Call> = calls.iter().skip(teams.rank.index).step_by(2).cloned().collect();
    let answers = if own.is_empty() { Vec::new() } else { run(&own)? };
    let within = [Axis::Tensor, Axis::Sequence].map(|axis| engine.group(axis));
    let is_spokesman = within.iter().flatten().all(|group| group.rank.index == 0);
    match (is_spokesman, teams.rank.index) {
        (false, _) => Ok(answers),
        (true, 0) => {
            let both = [answers, teams.receive(1)?];
            Ok((0..calls.len()).map(|at| both[at % 2][at / 2].clone()).collect())
        }
        (true, _) => teams.send(0, &answers).map(|()| answers),
    }
}
