//! One sample's sampler step: guidance, the update, rounding and the error that is scored.

use candle_core::{DType, Result, bail};

use crate::{HostTensor, Kernels, Tensor, cpu};

/// The denoiser's predictions for one sample.
#[derive(Clone, Copy)]
pub struct Guided<'a> {
    pub conditional: &'a Tensor,
    /// `u` and `w` of `v = u + w·(c − u)`.
    pub unconditional: Option<(&'a Tensor, f32)>,
    /// `s` and `w` of `v += w·(c − s)`, where `s` was predicted with layers skipped.
    pub skipped: Option<(&'a Tensor, f32)>,
}

/// How the next latent follows from the step's mean.
#[derive(Clone, Copy)]
pub enum Outcome<'a> {
    Mean,
    /// The mean plus this noise times this deviation.
    Drawn(&'a Tensor, f32),
    /// Already known, as in a replay.
    Given(&'a Tensor),
}

/// The part of a latent that inpainting does not sample. Its mean is its next value, so it adds
/// nothing to the squared error.
#[derive(Clone, Copy)]
pub struct Kept<'a> {
    /// 0 where the next latent is `values`, and 1 where it is sampled.
    pub mask: &'a Tensor,
    pub values: &'a Tensor,
}

/// `mean = latent_weight·x + velocity_weight·v + weight·history`, which every rule reduces to.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub velocity: Guided<'a>,
    pub latent_weight: f32,
    pub velocity_weight: f32,
    pub history: Option<(&'a Tensor, f32)>,
    /// Asks for `x − sigma·v`, which a second-order solver keeps as history.
    pub denoise_from: Option<f32>,
    pub outcome: Outcome<'a>,
    pub kept: Option<Kept<'a>>,
    /// The next latent is rounded to this type before it is scored, and returned as f32.
    pub round_to: DType,
}

pub struct Stepped {
    pub next: Tensor,
    pub mean: Tensor,
    pub denoised: Option<Tensor>,
    /// A few f64 values that add up to the mean of `(next − mean)²`, which is finite only if all of
    /// `next` and `mean` are.
    pub squared_error: Tensor,
}

impl Kernels {
    /// All tensors are f32, on every device.
    pub fn step(&self, latent: &Tensor, op: Step) -> Result<Stepped> {
        let Guided { conditional, unconditional, skipped } = op.velocity;
        let weighted = [unconditional, skipped, op.history].into_iter().flatten();
        let outcome = match op.outcome {
            Outcome::Mean => None,
            Outcome::Drawn(tensor, _) | Outcome::Given(tensor) => Some(tensor),
        };
        let kept = op.kept.into_iter().flat_map(|kept| [kept.mask, kept.values]);
        let mut operands =
            weighted.map(|(tensor, _)| tensor).chain(outcome).chain(kept).chain([conditional]);
        if let Some(odd) = operands.find(|tensor| tensor.dims() != latent.dims()) {
            bail!("a step on a {:?} latent was given {:?}", latent.dims(), odd.dims());
        }
        match self {
            Self::Fast(_) => cpu::step::run(latent, op),
            Self::Reference => reference(latent, op),
            Self::Cuda(gpu) => crate::cuda::step::run(gpu, latent, op),
        }
    }
}

fn reference(latent: &Tensor, op: Step) -> Result<Stepped> {
    let times = |tensor: &HostTensor, weight: f32| tensor * f64::from(weight);
    let (latent, conditional) = (latent.host()?, op.velocity.conditional.host()?);
    let mut velocity = match op.velocity.unconditional {
        Some((plain, weight)) => (plain.host()? + times(&(conditional - plain.host()?)?, weight)?)?,
        None => conditional.clone(),
    };
    if let Some((skipped, weight)) = op.velocity.skipped {
        velocity = (velocity + times(&(conditional - skipped.host()?)?, weight)?)?;
    }
    let mut mean = (times(latent, op.latent_weight)? + times(&velocity, op.velocity_weight)?)?;
    if let Some((history, weight)) = op.history {
        mean = (mean + times(history.host()?, weight)?)?;
    }
    let next = match op.outcome {
        Outcome::Mean => mean.clone(),
        Outcome::Drawn(noise, deviation) => (&mean + times(noise.host()?, deviation)?)?,
        Outcome::Given(next) => next.host()?.clone(),
    };
    let rounded = |x: &HostTensor| x.to_dtype(op.round_to)?.to_dtype(DType::F32);
    let mut next = rounded(&next)?;
    if let Some(Kept { mask, values }) = op.kept {
        let is_sampled = mask.host()?.ne(0.0)?;
        next = is_sampled.where_cond(&next, &rounded(values.host()?)?)?;
        mean = is_sampled.where_cond(&mean, &next)?;
    }
    let squared_error = (&next - &mean)?.to_dtype(DType::F64)?.sqr()?.mean_all()?.reshape(1)?;
    let denoised = op.denoise_from.map(|sigma| latent - times(&velocity, sigma)?).transpose()?;
    Ok(Stepped {
        next: next.into(),
        mean: mean.into(),
        denoised: denoised.map(Tensor::from),
        squared_error: squared_error.into(),
    })
}
