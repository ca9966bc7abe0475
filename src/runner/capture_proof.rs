//! Whether CUDA graphs may hold this engine's collectives. All ranks must come to one answer.

use candle_core::bail;
use rollflow_kernels::{Kernels, Peers, Tensor};

use super::model_runner::ModelRunner;
use crate::error::{Error, ErrorKind, Result, catch_panic, failed};
use crate::parallel::{Axis, Group, Mesh, Round};

const SHARD_WIDTH: usize = 64;

impl ModelRunner {
    /// Every rank's part, once it has loaded. Graphs stay on only if they can on all ranks.
    pub fn agree_on_graphs(&mut self, mesh: &Mesh) -> Result<()> {
        if !self.kernels().is_gpu() || !mesh.topology.shards_forward() {
            return Ok(());
        }
        let ranks = mesh.topology.world_size();
        // Ranks swap offloaded experts at different times, and each swap drops their graphs.
        let allows = self.cuda_graphs
            && self.weights.offloaded_expert_bytes.is_none()
            && self.weights.stream.is_none();
        let vote = || allows.then_some(()).ok_or_else(|| failed!("it uses no graphs"));
        self.ranks_allow_graphs = false;
        if mesh.round(ranks, vote).is_err() {
            return mesh.health().check();
        }
        let plain = |error| Error::from_kernels(&error, ErrorKind::Failed, "");
        let prove = || catch_panic(|| prove(self.kernels(), mesh).map_err(plain));
        let proof = mesh
            .round(ranks, || Peers::check_environment().map_err(plain))
            .and_then(|()| mesh.round_of(Round::ForwardPass, ranks, prove));
        mesh.health().check()?;
        if let (Err(error), 0) = (&proof, mesh.rank) {
            tracing::warn!("CUDA graphs are off, since they cannot hold collectives: {error}");
        }
        self.ranks_allow_graphs = proof.is_ok();
        Ok(())
    }
}

/// NCCL does not document transfers from memory that a graph allocates, so they are tried out: a
/// plain run, a capture and a second launch, with equal shards and with unequal ones.
fn prove(kernels: &Kernels, mesh: &Mesh) -> candle_core::Result<()> {
    let groups = [Axis::Tensor, Axis::Sequence].into_iter().filter_map(|axis| mesh.group(axis));
    for (axis, group) in groups.enumerate() {
        for width in [0, 1].map(|odd| group.rank.size * SHARD_WIDTH + odd) {
            let key = format!("all-gather {axis} {width}");
            for run in 0..3 {
                if !gathers(kernels, group, key.as_bytes(), width, run)? {
                    bail!("an all-gather in a graph gave wrong values");
                }
            }
        }
    }
    Ok(())
}

fn gathers(
    kernels: &Kernels,
    group: Group,
    key: &[u8],
    width: usize,
    run: usize,
) -> candle_core::Result<bool> {
    // Whole numbers that bf16 holds.
    let values = (0..2 * width).map(|index| ((index + 7 * run) % 251) as f32);
    let whole = Tensor::vector(values)?.reshape((2, width))?;
    let columns = group.rank.shard(width);
    let shard = kernels.activations(&whole.narrow(1, columns.start, columns.len())?)?;
    let gathered = kernels.run_graph(key, &[shard], &|inputs| {
        Ok(vec![group.gather_columns(kernels, &kernels.activations(&inputs[0])?, width)?])
    })?;
    let gathered = kernels.download(&gathered[0])?.wait()?.to_dtype(whole.dtype())?;
    Ok(gathered.to_vec2::<f32>()? == whole.to_vec2::<f32>()?)
}
