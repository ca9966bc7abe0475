//! What a forward pass runs with: kernels, weights, adapters, the KV cache and the ranks' mesh.

use std::ops::Range;

use candle_core::{Result, bail};
use rollflow_kernels::{
    Attention, ComputeDtype, GemmKind, Kernels, Lora, Matrix, Paged, Span, Stream, Tensor,
};

use crate::interrupt::Interrupt;
use crate::parallel::{Axis, Group, GroupRank, Mesh};
use crate::weights::{
    AdapterSlots, AdapterTable, LoraStack, MatrixId, TensorId, WeightStream, Weights,
};

static NO_ADAPTERS: AdapterTable = AdapterTable::new();

#[derive(Clone, Copy)]
pub struct ForwardContext<'a> {
    pub kernels: &'a Kernels,
    pub weights: &'a Weights,
    pub(super) adapters: &'a AdapterTable,
    stream: Option<&'a WeightStream>,
    interrupt: Option<&'a Interrupt>,
    /// Each sample's adapters.
    stacks: &'a [LoraStack],
    /// Each sample's rows, which matter only when their adapters differ.
    spans: &'a [Span],
    pub(super) kv_cache: Option<Paged<'a>>,
    /// The first layer that this rank's KV cache holds.
    pub(super) first_layer: usize,
    pub(super) gemm_kind: GemmKind,
    /// Absent for a model that this rank holds in full.
    mesh: Option<&'a Mesh>,
    /// Each sample's whole length, if the rows are only this rank's shard of its tokens.
    pub(super) sequence_lengths: Option<&'a [usize]>,
    pub uses_cudnn: bool,
    pub(super) compute_dtype: ComputeDtype,
}

impl<'a> ForwardContext<'a> {
    pub fn new(kernels: &'a Kernels, weights: &'a Weights) -> Self {
        Self {
            kernels,
            weights,
            adapters: &NO_ADAPTERS,
            stream: None,
            interrupt: None,
            stacks: &[],
            spans: &[],
            kv_cache: None,
            first_layer: 0,
            gemm_kind: GemmKind::CublasLt,
            mesh: None,
            sequence_lengths: None,
            uses_cudnn: false,
            compute_dtype: ComputeDtype::F32,
        }
    }

    /// For an LLM batch. It uses our GEMM, since cuBLASLt's summation order depends on the batch size.
    pub fn with_kv_cache(self, kv_cache: Paged<'a>, first_layer: usize) -> Self {
        Self { kv_cache: Some(kv_cache), first_layer, gemm_kind: GemmKind::BatchInvariant, ..self }
    }

    /// For layers with a row or two for each sample, which cuBLASLt would take one sample at a time.
    pub fn with_batch_invariant_gemm(self) -> Self {
        Self { gemm_kind: GemmKind::BatchInvariant, ..self }
    }

    /// For a [sharded](super::shard_parameters) model. Every rank must run the same forward pass.
    pub fn with_mesh(self, mesh: Option<&'a Mesh>) -> Self {
        Self { mesh, ..self }
    }

    pub fn with_interrupt(self, interrupt: Option<&'a Interrupt>) -> Self {
        Self { interrupt, ..self }
    }

    pub fn with_stream(self, stream: Option<&'a WeightStream>) -> Self {
        Self { stream, ..self }
    }

    pub fn with_cudnn(self, uses_cudnn: bool) -> Self {
        Self { uses_cudnn, ..self }
    }

    pub fn with_compute_dtype(self, compute_dtype: ComputeDtype) -> Self {
        Self { compute_dtype, ..self }
    }

    /// Heavy layers call this first, so that an abort need not wait for the end of the pass.
    pub(super) fn check_interrupt(self) -> Result<()> {
        if self.interrupt.is_some_and(Interrupt::should_stop) {
            bail!("the pass was interrupted");
        }
        Ok(())
    }

    /// Attention on this rank alone, which an abort can end early.
    pub fn local_attention(self, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
        let interrupt = self.interrupt;
        let should_stop = move || interrupt.is_some_and(Interrupt::should_stop);
        let op = Attention { uses_cudnn: self.uses_cudnn, compute_dtype: self.compute_dtype, ..op };
        self.kernels.attention(streams, Attention { should_stop: Some(&should_stop), ..op })
    }

    /// Waits for a GPU, so it cannot be part of a graph.
    pub fn to_host(self, x: &Tensor) -> Result<Tensor> {
        self.kernels.download(x)?.wait()?.contiguous()
    }

    pub fn with_sequence_shard(self, lengths: &'a [usize]) -> Self {
        Self { sequence_lengths: Some(lengths), ..self }
    }

    pub(super) fn group(self, axis: Axis) -> Option<Group<'a>> {
        self.mesh?.group(axis)
    }

    /// A vocabulary-parallel embedding lookup. `read` returns rows of this rank's shard.
    pub(super) fn sharded_lookup(
        self,
        vocab_size: usize,
        ids: &[u32],
        read: impl Fn(&[u32]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(group) = self.group(Axis::Tensor) else { return read(ids) };
        let held_by = |rank: GroupRank| {
            let shard = rank.shard(vocab_size);
            (0..ids.len()).filter(move |&index| shard.contains(&(ids[index] as usize)))
        };
        let first = group.rank.shard(vocab_size).start as u32;
        let local = read(&held_by(group.rank).map(|index| ids[index] - first).collect::<Vec<_>>())?;
        let mut order = vec![u32::MAX; ids.len()];
        group
            .ranks()
            .flat_map(held_by)
            .zip(0..)
            .for_each(|(index, position)| order[index] = position);
        let by_rank = group.all_gather(self.kernels, &local, 0, |rank| held_by(rank).count())?;
        self.kernels.gather(&by_rank, &order)
    }

    pub fn with_adapters(self, adapters: &'a AdapterTable, stacks: &'a [LoraStack]) -> Self {
        Self { adapters, stacks, ..self }
    }

    pub(super) fn num_samples(self) -> usize {
        self.stacks.len().max(1)
    }

    /// For layers whose input has sample `i` in `spans[i]`. Samples may share rows.
    pub fn with_spans(self, spans: &'a [Span]) -> Self {
        Self { spans, ..self }
    }

    /// A vector plus the adapters' offsets to it, which must be the same for the whole batch.
    pub(super) fn vector(self, id: TensorId) -> Result<Tensor> {
        let adapters = &self.adapters.read();
        let offsets = |stack: &'a LoraStack| {
            stack
                .0
                .iter()
                .filter_map(move |&(slot, scale)| Some((adapters[slot].offset(id)?, scale)))
        };
        let mut vector = self.weights.tensor(id).clone();
        let Some(stack) = self.stacks.iter().find(|stack| offsets(stack).next().is_some()) else {
            return Ok(vector);
        };
        if self.stacks.iter().any(|other| other != stack) {
            bail!("samples with different offsets were put in one pass");
        }
        for (offset, scale) in offsets(stack) {
            let offset = self.kernels.affine(&offset.unsqueeze(0)?, scale, 0.0)?;
            vector = self.kernels.add(&vector.unsqueeze(0)?, &offset)?.squeeze(0)?;
        }
        Ok(vector)
    }

    pub(super) fn vector_if_any(self, id: Option<TensorId>) -> Result<Option<Tensor>> {
        id.map(|id| self.vector(id)).transpose()
    }

    /// The first sample's adapters, for a pass or a layer in which no other's differ.
    pub(super) fn first_stack(self) -> &'a [(usize, f32)] {
        self.stacks.first().map_or(&[], |stack| &stack.0)
    }

    /// Whether the samples' adapters add nothing to a layer but LoRA pairs.
    pub(super) fn has_only_pairs(self, adapters: &AdapterSlots, layer: MatrixId) -> bool {
        self.stacks
            .iter()
            .flat_map(|stack| &stack.0)
            .all(|&(slot, _)| adapters[slot].has_only_pairs(layer))
    }

    /// A copy on the GPU of a weight that streams from the host.
    pub(super) fn streamed(self, id: MatrixId) -> Result<Option<Matrix>> {
        self.stream.map_or(Ok(None), |stream| stream.fetch(self.kernels, self.weights, id))
    }

    /// This rank's part of a layer's outputs.
    pub(super) fn shard_of(self, outputs: usize) -> Range<usize> {
        self.group(Axis::Tensor).map_or(0..outputs, |group| group.rank.shard(outputs))
    }

    /// A layer's rows in order, as runs that each have one set of adapters.
    pub(super) fn runs(self, rows: usize) -> Result<Vec<(Range<usize>, &'a LoraStack)>> {
        let mut runs = Vec::new();
        if self.stacks.iter().all(|stack| *stack == self.stacks[0]) {
            runs.extend(self.stacks.first().map(|stack| (0..rows, stack)));
        } else {
            runs.extend(self.spans.iter().map(|span| span.rows.clone()).zip(self.stacks));
            runs.sort_by_key(|(run, _)| run.start);
            runs.dedup_by(|(next, next_stack), (run, stack)| {
                let joins = stack == next_stack && next.start <= run.end;
                run.end = if joins { next.end } else { run.end };
                joins
            });
            if runs.iter().map(|(run, _)| run.len()).sum::<usize>() != rows {
                bail!("the samples' spans do not cover a layer's {rows} rows");
            }
        }
        Ok(runs)
    }

    /// The LoRA matrices for a layer whose input has this many rows.
    pub(super) fn loras<'t>(
        self,
        adapters: &'t AdapterSlots,
        layer: MatrixId,
        rows: usize,
    ) -> Result<Vec<Lora<'t>>> {
        let pairs = self.runs(rows)?.into_iter().flat_map(|(rows, stack)| {
            stack.0.iter().flat_map(move |&(slot, strength)| {
                let rows = rows.clone();
                adapters[slot].pairs(layer).map(move |([down, up], scale)| Lora {
                    down,
                    up,
                    scale: scale * strength,
                    rows: rows.clone(),
                })
            })
        });
        Ok(pairs.collect())
    }
}
