//! What solvers, guidance and TeaCache do beside the sampler's step.

use candle_core::{DType, Result, bail};

use crate::{HostTensor, Kernels, Tensor, cpu};

pub(crate) const MAX_TERMS: usize = 4;

/// `u + weight·(c − u)`, with each patch of all channels rescaled to the norm of `c`'s patch.
#[derive(Clone, Copy)]
pub struct Rescaled<'a> {
    /// `[channels, height, width]`.
    pub conditional: &'a Tensor,
    pub unconditional: &'a Tensor,
    pub weight: f32,
    /// The side of a patch.
    pub patch: usize,
}

impl Kernels {
    /// The weighted sum of one to four f32 tensors, in their order.
    pub fn mix(&self, terms: &[(&Tensor, f32)]) -> Result<Tensor> {
        let alike = terms.iter().all(|(x, _)| x.dims() == terms[0].0.dims());
        if !(1..=MAX_TERMS).contains(&terms.len()) || !alike {
            bail!("{} tensors cannot be mixed", terms.len());
        }
        match self {
            Self::Fast(_) => cpu::latents::mix(terms),
            Self::Reference => {
                let add =
                    |sum, &(x, weight): &(&Tensor, f32)| sum + (x.host()? * f64::from(weight))?;
                terms[0].0.map_host(|first| terms.iter().try_fold(first.zeros_like()?, add))
            }
            Self::Cuda(gpu) => crate::cuda::latents::mix(gpu, terms),
        }
    }

    /// All tensors are f32.
    pub fn rescaled_guidance(&self, op: Rescaled) -> Result<Tensor> {
        let c = op.conditional;
        let u = op.unconditional;
        let patch = op.patch;
        let (channels, height, width) = c.dims3()?;
        if u.dims() != c.dims() || patch == 0 || height % patch != 0 || width % patch != 0 {
            bail!("{:?} and {:?} do not divide into patches of {patch}", c.dims(), u.dims());
        }
        match self {
            Self::Fast(_) => cpu::latents::rescaled_guidance(op),
            Self::Reference => {
                let shape = (channels, height / patch, patch, width / patch, patch);
                let (c, u) = (c.host()?, u.host()?);
                let guided = (u + ((c - u)? * f64::from(op.weight))?)?.reshape(shape)?;
                let length =
                    |x: &HostTensor| x.reshape(shape)?.sqr()?.sum_keepdim((0, 2, 4))?.sqrt();
                let rescaled = guided.broadcast_mul(&(length(c)? / length(&guided)?)?)?;
                Tensor::from(rescaled).reshape(c.shape())
            }
            Self::Cuda(gpu) => crate::cuda::latents::rescaled_guidance(gpu, op),
        }
    }

    /// `Σ|now − before| / Σ|before|`, for matrices of activations. It waits for a GPU.
    pub fn relative_change(&self, now: &Tensor, before: &Tensor) -> Result<f64> {
        if now.dims2()? != before.dims2()? {
            bail!("{:?} cannot be compared with {:?}", now.dims(), before.dims());
        }
        let by_row = match self {
            Self::Fast(isa) => cpu::latents::row_changes(*isa, now, before),
            Self::Reference => {
                let (now, before) = (now.host()?, before.host()?);
                HostTensor::stack(&[(now - before)?.abs()?.sum(1)?, before.abs()?.sum(1)?], 1)
                    .map(Tensor::from)
            }
            Self::Cuda(gpu) => crate::cuda::latents::row_changes(gpu, now, before),
        };
        let rows = self.download(&by_row?)?.wait()?.to_dtype(DType::F64)?.to_vec2::<f64>()?;
        let total = |column: usize| rows.iter().map(|row| row[column]).sum::<f64>();
        Ok(total(0) / total(1))
    }
}
