//! Linear layers that read the same input, and that a GPU takes in one launch and a CPU in one
//! round of its threads. The bits are those of one layer after another.

use candle_core::{DType, Result, bail};

use crate::cuda::gemm;
use crate::{GemmKind, Kernels, Linear, Rows, Tensor, cpu};

/// Whether the layer is a bf16 GEMM of ours, with no more than LoRAs and a bias.
fn can_join(op: &Linear) -> bool {
    op.gemm_kind == GemmKind::BatchInvariant
        && op.weight.plain().is_ok_and(|weight| weight.dtype() != DType::F32)
        && op.activation.is_none()
        && op.gate.is_none()
        && op.residual.is_none()
}

fn have_one_dtype(ops: &[Linear]) -> bool {
    ops.first().is_some_and(|first| ops.iter().all(|op| op.compute_dtype == first.compute_dtype))
}

impl Kernels {
    /// Each layer's output, as for queries, keys and values.
    pub fn linears(&self, x: &Tensor, ops: &[Linear]) -> Result<Vec<Tensor>> {
        match self {
            Self::Cuda(gpu)
                if (1..=gemm::MAX_LAYERS).contains(&ops.len()) && ops.iter().all(can_join) =>
            {
                ops.iter().try_for_each(|op| op.check(x))?;
                gemm::linears(gpu, x, ops)
            }
            Self::Fast(isa) if have_one_dtype(ops) => {
                ops.iter().try_for_each(|op| op.check(x))?;
                cpu::linear::run_all(*isa, x, ops)
            }
            _ => ops.iter().map(|&op| self.linear(x, op)).collect(),
        }
    }

    /// `gate(x) · up(x)`, as in SwiGLU, where `gate` has the activation.
    pub fn gated_linear(&self, x: &Tensor, gate: Linear, up: Linear) -> Result<Tensor> {
        if gate.gate.is_some() || gate.weight.outputs() != up.weight.outputs() {
            bail!("a gated layer needs two projections of one size, and no other gate");
        }
        match self {
            Self::Cuda(gpu) if can_join(&Linear { activation: None, ..gate }) && can_join(&up) => {
                gate.check(x)?;
                up.check(x)?;
                gemm::gated_linear(gpu, x, [gate, up])
            }
            Self::Fast(_) if x.dim(0)? <= cpu::FEW_ROWS && gate.residual.is_none() => {
                let both = self.linears(x, &[gate, up])?;
                both[0].map_host(|gate| gate * both[1].host()?)
            }
            _ => self.linear(x, Linear { gate: Some(Rows::each(&self.linear(x, up)?)), ..gate }),
        }
    }
}
