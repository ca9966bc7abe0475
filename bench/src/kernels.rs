//! Single operations, by the names that `rollflow_kernels::check::rates` gives them.

use candle_core::{Result, Tensor};
use candle_nn::ops;
use rollflow_kernels::{Isa, Kernels, check};
use serde_json::{Value, json};

use crate::{fastest, random};

const RUNS: usize = 7;
const TOKENS: usize = 1024;
const HEADS: usize = 24;
const DIM: usize = 1536;
const MLP_DIM: usize = 4 * DIM;
const CHANNELS: usize = 256;
const SIDE: usize = 128;

pub fn ours() -> Result<Value> {
    // Inside the pool, as the engine runs them.
    let rates = rayon::scope(|_| check::rates(&Kernels::Fast(Isa::best())))?.into_iter();
    Ok(rates
        .map(|rate| (rate.name, json!({"seconds": rate.seconds, "flops": rate.flops})))
        .collect())
}

pub fn stock() -> Result<Value> {
    let (x, one) = (random(&[TOKENS, DIM])?, random(&[1, DIM])?);
    let (weight, bias) = (random(&[MLP_DIM, DIM])?, random(&[MLP_DIM])?);
    let linear = |x: &Tensor| x.matmul(&weight.t()?)?.broadcast_add(&bias);
    let heads = random(&[HEADS, TOKENS, DIM / HEADS])?;
    let attention =
        || ops::softmax_last_dim(&(&heads * 0.125)?.matmul(&heads.t()?)?)?.matmul(&heads);
    let vector = random(&[DIM])?;
    let image = random(&[1, CHANNELS, SIDE, SIDE])?;
    let (filter, filter_bias) = (random(&[CHANNELS, CHANNELS, 3, 3])?, random(&[CHANNELS, 1, 1])?);
    Ok(json!({
        "linear, 1024×1536×6144": fastest(RUNS, || linear(&x))?,
        "the same with GELU": fastest(RUNS, || linear(&x)?.gelu())?,
        "linear, one row": fastest(RUNS, || linear(&one))?,
        "attention, 24 heads × 1024 × 64": fastest(RUNS, attention)?,
        "norm with modulation, 1024×1536": fastest(RUNS, || ops::layer_norm(&x, &(&vector + 1.0)?, &vector, 1e-6))?,
        "3×3 convolution, 256 channels, 128²": fastest(RUNS, || image.conv2d(&filter, 1, 1, 1, 1)?.broadcast_add(&filter_bias))?,
    }))
}
