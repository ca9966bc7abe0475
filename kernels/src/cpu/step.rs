//! The sampler step. Products and sums are rounded one by one, in the order that PyTorch's
//! element-wise operations take, so that a trainer's replay lands as close as it can.

use candle_core::{DType, Result, bail};
use half::{bf16, f16};

use crate::operand::Floats;
use crate::{Outcome, Step, Stepped, Tensor};

/// Replaces each of `values` by `update(value, the same element of other)`.
fn combine(values: &mut [f32], other: &Tensor, update: impl Fn(f32, f32) -> f32) -> Result<()> {
    for (value, &other) in values.iter_mut().zip(Floats::dense(other)?.values()) {
        *value = update(*value, other);
    }
    Ok(())
}

fn copy_kept(values: &mut [f32], kept: &[f32], mask: &Tensor) -> Result<()> {
    for ((value, &kept), &mask) in values.iter_mut().zip(kept).zip(Floats::dense(mask)?.values()) {
        *value = if mask == 0.0 { kept } else { *value };
    }
    Ok(())
}

pub(crate) fn run(latent: &Tensor, op: Step) -> Result<Stepped> {
    let tensor = |values: Vec<f32>| Tensor::from_vec(values, latent.shape());
    let conditional = Floats::dense(op.velocity.conditional)?;
    let mut velocity = conditional.values().to_vec();
    if let Some((plain, weight)) = op.velocity.unconditional {
        combine(&mut velocity, plain, |c, u| u + weight * (c - u))?;
    }
    if let Some((skipped, weight)) = op.velocity.skipped {
        let skipped = Floats::dense(skipped)?;
        for ((v, c), s) in velocity.iter_mut().zip(conditional.values()).zip(skipped.values()) {
            *v += (c - s) * weight;
        }
    }
    let denoised = op.denoise_from.map(|sigma| {
        let mut denoised = velocity.clone();
        combine(&mut denoised, latent, |v, x| x - sigma * v)?;
        tensor(denoised)
    });

    let mut mean = velocity;
    combine(&mut mean, latent, |v, x| x * op.latent_weight + v * op.velocity_weight)?;
    if let Some((history, weight)) = op.history {
        combine(&mut mean, history, |m, h| m + h * weight)?;
    }
    let mut next = mean.clone();
    match op.outcome {
        Outcome::Mean => {}
        Outcome::Drawn(noise, deviation) => combine(&mut next, noise, |m, e| m + deviation * e)?,
        Outcome::Given(given) => combine(&mut next, given, |_, given| given)?,
    }
    if let Some(kept) = op.kept {
        copy_kept(&mut next, Floats::dense(kept.values)?.values(), kept.mask)?;
    }
    match op.round_to {
        DType::F32 => {}
        DType::BF16 => next.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
        DType::F16 => next.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32()),
        other => bail!("latents cannot be rounded to {other:?}"),
    }
    if let Some(kept) = op.kept {
        copy_kept(&mut mean, &next, kept.mask)?;
    }
    let errors = next.iter().zip(&mean).map(|(next, mean)| f64::from(next - mean));
    let squared_error = errors.map(|error| error * error).sum::<f64>() / next.len() as f64;
    Ok(Stepped {
        next: tensor(next)?,
        mean: tensor(mean)?,
        denoised: denoised.transpose()?,
        squared_error: Tensor::vector([squared_error])?,
    })
}
