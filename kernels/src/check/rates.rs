//! Single operations at SD3.5-medium's sizes, timed. `bench/` times the same ones in its peers.

use std::time::Instant;

use candle_core::Result;

use super::Trial;
use crate::{
    Activation, Attention, Conv3x3, GroupNorm, Kernels, Linear, Modulation, Norm, NormKind, Rows,
    Span, Stream, Tensor,
};

const RUNS: usize = 7;
/// Calls in one run on a GPU, so that the wait at its end does not count.
const QUEUED: usize = 50;

const TOKENS: usize = 1024;
const DIM: usize = 1536;
const MLP_DIM: usize = 4 * DIM;
const CHANNELS: usize = 256;
const SIDE: usize = 128;

pub struct Rate {
    pub name: &'static str,
    /// The time of the fastest run.
    pub seconds: f64,
    /// The plain algorithm's FLOPs, for compute-bound operations.
    pub flops: Option<f64>,
    /// The bytes read and written, for memory-bound operations.
    pub bytes: Option<f64>,
}

fn fastest<T>(kernels: &Kernels, work: impl Fn() -> Result<T>) -> Result<f64> {
    let calls = if kernels.is_gpu() { QUEUED } else { 1 };
    let run = || {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work().map(drop))?;
        kernels.synchronize().map(|()| start.elapsed().as_secs_f64() / calls as f64)
    };
    run()?;
    (0..RUNS).try_fold(f64::INFINITY, |best, _| Ok(best.min(run()?)))
}

pub fn rates(kernels: &Kernels) -> Result<Vec<Rate>> {
    let mut trial = Trial::new(kernels, kernels.activation_type());
    let (x, one) = (trial.tensor(&[TOKENS, DIM])?, trial.tensor(&[1, DIM])?);
    let weight = trial.weight(MLP_DIM, DIM)?;
    let bias = trial.tensor(&[MLP_DIM])?;
    let linear = Linear::new(&weight, Some(&bias));
    let with_gelu = Linear { activation: Some(Activation::GeluTanh), ..linear };
    let spans = [Span::from(0..TOKENS)];
    let stream = Stream::new([&x, &x, &x], &spans);
    let attend =
        |width| Ok(kernels.attention(&[stream], Attention::new(DIM / width, width))?.remove(0));
    let shared = Rows::indexed(&one, &[0; TOKENS]);
    let modulation = Some(Modulation { shift: shared, scale: shared });
    let norm = Norm { modulation, ..Norm::new(NormKind::Layer, 1e-6) };
    let heads = x.reshape(((), 64))?;
    let head_weight = trial.tensor(&[64])?;
    let head_norm = Norm { weight: Some(&head_weight), ..Norm::new(NormKind::Rms, 1e-6) };
    let (image, vector) = (trial.tensor(&[SIDE, SIDE, CHANNELS])?, trial.tensor(&[CHANNELS])?);
    let filter = trial.weight(CHANNELS, 9 * CHANNELS)?;
    let conv = Conv3x3::new(&filter, &vector);
    let group_norm = GroupNorm { groups: 32, eps: 1e-6, weight: &vector, bias: &vector };

    type Timed<'a> = (&'static str, usize, &'a dyn Fn() -> Result<Tensor>);
    let gemm = 2 * TOKENS * DIM * MLP_DIM;
    let scores = 4 * TOKENS * TOKENS * DIM;
    let by_flops: [Timed; 6] = [
        ("linear, 1024×1536×6144", gemm, &|| kernels.linear(&x, linear)),
        ("the same with GELU", gemm, &|| kernels.linear(&x, with_gelu)),
        ("attention, 24 heads × 1024 × 64", scores, &|| attend(64)),
        ("attention, 12 heads × 1024 × 128", scores, &|| attend(128)),
        ("attention, 3 heads × 1024 × 512", scores, &|| attend(512)),
        ("3×3 convolution, 256 channels, 128²", 18 * image.elem_count() * CHANNELS, &|| {
            kernels.conv3x3(&image, conv)
        }),
    ];
    let by_bytes: [Timed; 5] = [
        ("linear, one row", 2 * DIM * MLP_DIM, &|| kernels.linear(&one, linear)),
        ("norm with modulation, 1024×1536", 2 * x.byte_count(), &|| kernels.norm(&x, norm)),
        ("QK norm, 24 heads × 1024 × 64", 2 * x.byte_count(), &|| {
            kernels.norm(&heads, head_norm)
        }),
        ("residual, 1024×1536", 3 * x.byte_count(), &|| kernels.add(&x, &x)),
        ("group norm, 256 channels, 128²", 3 * image.byte_count(), &|| {
            kernels.group_norm(&image.flatten_to(1)?, group_norm)
        }),
    ];
    let time = |(name, amount, work): Timed, is_flops: bool| {
        let amount = amount as f64;
        let [flops, bytes] = [is_flops, !is_flops].map(|is_set| is_set.then_some(amount));
        Ok(Rate { name, seconds: fastest(kernels, work)?, flops, bytes })
    };
    let by_flops = by_flops.into_iter().map(|timed| time(timed, true));
    by_flops.chain(by_bytes.into_iter().map(|timed| time(timed, false))).collect()
}
