//! The cases for the sampler and for moving values about.

use candle_core::{DType, Result};

use super::Trial;
use crate::{
    Attention, GroupNorm, Guided, Isa, Kept, Kernels, Norm, NormKind, Outcome, Span, Step, Stream,
    Tensor,
};

pub fn step(trial: &mut Trial) -> Result<()> {
    for shape in [[3, 5, 7], [4, 33, 31]] {
        let operands = (0..6).map(|_| trial.unrounded(&shape)).collect::<Result<Vec<_>>>()?;
        let [latent, conditional, plain, skipped, history, other] =
            [0, 1, 2, 3, 4, 5].map(|i| &operands[i]);
        let bare = Step {
            velocity: Guided { conditional, unconditional: None, skipped: None },
            latent_weight: 0.9,
            velocity_weight: -0.12,
            history: None,
            denoise_from: None,
            outcome: Outcome::Mean,
            kept: None,
            round_to: DType::F32,
        };
        let mut steps = vec![bare];
        for outcome in [Outcome::Mean, Outcome::Drawn(other, 0.3), Outcome::Given(other)] {
            steps.extend([DType::F32, DType::BF16, DType::F16].map(|round_to| Step {
                velocity: Guided {
                    conditional,
                    unconditional: Some((plain, 4.5)),
                    skipped: Some((skipped, 2.8)),
                },
                history: Some((history, 0.05)),
                denoise_from: Some(0.7),
                outcome,
                round_to,
                ..bare
            }));
        }
        let stripes = (0..latent.elem_count()).map(|index| f32::from(index % 3 > 0));
        let mask = &trial.kernels.upload_unrounded(&Tensor::vector(stripes)?.reshape(&shape)?)?;
        let kept = Some(Kept { mask, values: history });
        steps.extend([4, 5, 9].map(|index| Step { kept, ..steps[index] }));
        for op in steps {
            let stepped = trial.kernels.step(latent, op)?;
            let error = trial.kernels.download(&stepped.squared_error)?.wait()?;
            let error = error.map_host(|parts| parts.sum_all())?;
            for result in [stepped.next, stepped.mean, error].iter().chain(&stepped.denoised) {
                trial.record(result)?;
            }
        }
    }
    Ok(())
}

pub fn noise(trial: &mut Trial) -> Result<()> {
    for (seed, count) in [(0, 1), (1, 23), (i64::MAX as u64 - 9, 50_001)] {
        let drawn = trial.kernels.noise(seed, &[count])?;
        trial.record(&drawn)?;
        trial.expect_same(&drawn, &Kernels::Fast(Isa::best()).noise(seed, &[count])?)?;
    }
    Ok(())
}

pub fn copies(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let latent = trial.unrounded(&[3, 5, 2, 7, 2])?;
    let table = trial.tensor(&[40, 27])?;
    let (left, right) = (trial.tensor(&[40, 16])?, trial.tensor(&[2, 27])?);
    // Large enough for threads to share it.
    let large = trial.tensor(&[150, 131])?;
    let results = [
        kernels.concat(&[&large, &large.narrow(1, 3, 100)?], 1)?,
        kernels.concat(&[&large.narrow(0, 9, 131)?, &large], 0)?,
        kernels.activations(&latent.permute((1, 3, 0, 2, 4))?)?,
        kernels.affine(&latent.narrow(1, 1, 3)?, 0.65, 0.06)?,
        kernels.floats(&table.t()?, DType::F32)?,
        kernels.concat(&[&left, &table, &left], 1)?,
        kernels.concat(&[&right, &table], 0)?,
        kernels.gather(&table, &[39, 0, 7, 7])?,
        kernels.add(&left, &table.narrow(1, 9, 16)?)?,
    ];
    results.iter().try_for_each(|result| trial.record(result))?;
    for rounding in [DType::F32, DType::BF16, DType::F16] {
        let rounded = trial.fetch(&latent)?.to_dtype(rounding)?.to_dtype(DType::F32)?;
        trial.expect_same(&kernels.floats(&latent, rounding)?, &rounded)?;
    }
    Ok(())
}

/// On a GPU, a view of `x` whose last row is more than 2³¹ values from its first, as in a video's
/// tensors. A CPU's offsets are as wide as its addresses.
fn spread_out(kernels: &Kernels, x: &Tensor) -> Result<Tensor> {
    match kernels {
        Kernels::Cuda(gpu) => {
            let (rows, width) = x.dims2()?;
            let stride = ((1 << 31) / (rows - 1) + 1).next_multiple_of(8);
            let view = gpu.empty(&[rows, stride], DType::BF16)?.narrow(1, 0, width)?;
            crate::cuda::copy::copy(gpu, x, &view, crate::copy::Conversion::to(DType::BF16))?;
            Ok(view)
        }
        _ => Ok(x.clone()),
    }
}

pub fn far_offsets(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let x = spread_out(kernels, &trial.tensor(&[65, 64])?)?;
    let weight = trial.tensor(&[64])?;
    let spans = [Span::from(0..65)];
    let stream = Stream::new([&x, &x, &x], &spans);
    let results = [
        kernels.activations(&x)?,
        kernels.add(&x, &x)?,
        kernels.gather(&x, &[64])?,
        kernels.norm(&x, Norm::new(NormKind::Layer, 1e-6))?,
        kernels
            .group_norm(&x, GroupNorm { groups: 2, eps: 1e-6, weight: &weight, bias: &weight })?,
        kernels.attention(&[stream], Attention::new(1, 64))?.remove(0),
    ];
    results.iter().try_for_each(|result| trial.record(result))
}

pub fn latents(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (shape, patch) in [([3, 1, 1], 1), ([16, 6, 10], 2), ([5, 38, 66], 2)] {
        let inputs = (0..4).map(|_| trial.unrounded(&shape)).collect::<Result<Vec<_>>>()?;
        let terms: Vec<_> = inputs.iter().zip([0.5, -0.25, 0.3, 0.1]).collect();
        (1..=terms.len()).try_for_each(|count| trial.record(&kernels.mix(&terms[..count])?))?;
        let [conditional, unconditional] = [&inputs[0], &inputs[1]];
        let op = crate::Rescaled { conditional, unconditional, weight: 4.0, patch };
        trial.record(&kernels.rescaled_guidance(op)?)?;
    }
    for shape in [[1, 1], [9, 37], [3, 1000]] {
        let change =
            kernels.relative_change(&trial.tensor(&shape)?, &trial.around(&shape, 3.0, 1.0)?)?;
        trial.record(&Tensor::vector([change as f32])?)?;
    }
    Ok(())
}

pub fn word_sums(trial: &mut Trial) -> Result<()> {
    [1, 4095, 4096, 9001].into_iter().try_for_each(|count| sum_words(trial, count))
}

pub fn sum_words(trial: &mut Trial, count: usize) -> Result<()> {
    for dtype in [DType::BF16, DType::F32] {
        let x = trial.draw(&[count], 0.0, 2.0)?.to_dtype(dtype)?;
        let sums = trial.kernels.word_sums(&trial.kernels.upload_unrounded(&x)?)?;
        // In halves, which an f32 holds exactly.
        let halves = sums.into_iter().flat_map(|sum| [sum >> 20, sum & 0xf_ffff]);
        trial.record(&Tensor::vector(halves.map(|half| half as f32))?)?;
    }
    Ok(())
}
