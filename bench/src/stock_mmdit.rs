//! candle-transformers' MMDiT at the benchmark's size, in f32.
//!
//! Its whole model ties the hidden size to the depth, so only its blocks and final layer are timed.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use candle_transformers::models::mmdit::model::MMDiTCore;

use crate::{fastest, random};

const DIM: usize = 1536;
const SAMPLES: usize = 4;

struct RandomWeights;

impl SimpleBackend for RandomWeights {
    fn get(&self, shape: Shape, _: &str, _: Init, _: DType, _: &Device) -> Result<Tensor> {
        random(shape.dims())? * 0.03
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} was asked for without its shape")
    }

    /// The model finds its QK norms and second attentions by looking for their weights.
    fn contains_tensor(&self, name: &str) -> bool {
        let in_dual_block =
            ["joint_blocks.0.", "joint_blocks.1."].iter().any(|block| name.starts_with(block));
        in_dual_block || !name.contains("attn2")
    }
}

pub fn seconds() -> Result<f64> {
    let weights = VarBuilder::from_backend(Box::new(RandomWeights), DType::F32, Device::Cpu);
    let model = MMDiTCore::new(4, DIM, 24, 2, 16, false, weights)?;
    let (text, image) = (random(&[SAMPLES, 333, DIM])?, random(&[SAMPLES, 256, DIM])?);
    let conditioning = random(&[SAMPLES, DIM])?;
    fastest(2, || model.forward(&text, &image, &conditioning, None))
}
