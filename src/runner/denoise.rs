//! A denoiser's forward pass, with sequence and CFG parallelism.

use candle_core::Result;
use rollflow_kernels::{Span, Tensor};

use super::batch::{DenoiseBatch, DenoiseSample, HeadBatch, HeadOutput};
use super::batch::{ModulationBatch, ModulationInput};
use super::forward::Forward;
use super::graphs::{self, GraphInput, GraphKey, GraphOptions};
use crate::layers::ForwardContext;
use crate::models::denoisers::{BlockInput, Denoiser, Sample, TimestepCondition};
use crate::models::denoisers::{Tokens, concat_if_present};
use crate::parallel::{Axis, GroupRank};
use crate::pipelines::MAX_GRAPH_PROMPT_BYTES;

impl GraphInput for ModulationInput {
    fn map_tensors(&self, convert: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.map(convert)
    }
}

impl GraphInput for DenoiseSample {
    fn map_tensors(&self, convert: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.map(convert)
    }
}

fn borrowed(sample: &DenoiseSample) -> Sample<'_> {
    Sample { latent: &sample.latent, prompt: &sample.prompt, modulation: &sample.modulation }
}

pub struct DenoiserForward<'a> {
    pub denoiser: &'a dyn Denoiser,
    pub forward: Forward<'a>,
}

impl DenoiserForward<'_> {
    fn graph_options(&self, pass_size: usize) -> GraphOptions {
        GraphOptions { uses_graphs: self.forward.uses_graphs, pass_size }
    }

    pub fn modulation(&self, batch: &ModulationBatch) -> Result<Vec<Tensor>> {
        let key = |input: &ModulationInput| GraphKey {
            stage: "modulation",
            expert: batch.expert,
            lora: input.lora.clone(),
            ..GraphKey::default()
        };
        let options = self.graph_options(batch.inputs.len());
        let run = |inputs: &[ModulationInput]| self.run_modulation(inputs);
        graphs::run(self.forward.kernels(), options, &batch.inputs, key, run)
    }

    fn run_modulation(&self, inputs: &[ModulationInput]) -> Result<Vec<Tensor>> {
        let loras: Vec<_> = inputs.iter().map(|input| input.lora.clone()).collect();
        let ctx = self.forward.context(&loras).with_batch_invariant_gemm();
        let times: Vec<_> = inputs.iter().map(|input| &input.timestep_features).collect();
        let time = &ctx.kernels.concat(&times, 0)?;
        let pooled = concat_if_present(ctx, inputs.iter().map(|input| input.pooled.as_ref()))?;
        let rows = times[0].dim(0)?;
        let spans: Vec<_> =
            (0..times.len()).map(|i| Span::from(i * rows..(i + 1) * rows)).collect();
        let condition = TimestepCondition { time, pooled: pooled.as_ref() };
        let modulations = self.denoiser.modulation(ctx.with_spans(&spans), condition)?;
        spans.iter().map(|span| modulations.narrow(0, span.rows.start, rows)).collect()
    }

    /// Returns a tensor for each sample. Only rank 0's are the whole result.
    pub fn denoise(&self, batch: &DenoiseBatch) -> Result<Vec<Tensor>> {
        let key = |sample: &DenoiseSample| GraphKey {
            stage: "denoise",
            expert: batch.expert,
            lora: sample.lora.clone(),
            prompt: Some(sample.prompt.map(&mut |_| ())),
            skipped_layers: &batch.skipped_layers,
            uses_cudnn: batch.uses_cudnn,
            returns_hidden: batch.returns_hidden,
        };
        let mut options = self.graph_options(batch.pass_size);
        let mut prompts = batch.samples.iter().map(|sample| sample.prompt.text.byte_count());
        options.uses_graphs &= prompts.all(|bytes| bytes <= MAX_GRAPH_PROMPT_BYTES);
        let run = |samples: &[DenoiseSample]| self.run(batch, samples);
        self.cfg_parallel(&batch.samples, |samples| {
            graphs::run(self.forward.kernels(), options, samples, key, run)
        })
    }

    fn run(&self, batch: &DenoiseBatch, samples: &[DenoiseSample]) -> Result<Vec<Tensor>> {
        let loras: Vec<_> = samples.iter().map(|sample| sample.lora.clone()).collect();
        let ctx = self.forward.context(&loras).with_cudnn(batch.uses_cudnn);
        let samples: Vec<Sample> = samples.iter().map(borrowed).collect();
        let mut image = self.denoiser.embed(ctx, &samples)?;
        self.sequence_parallel(ctx, &mut image, |ctx, image| {
            let text = image.prompts(ctx, &samples)?;
            // The layers around the blocks take little time, and rounding there would cost accuracy.
            let ctx = ctx.with_compute_dtype(batch.compute_dtype);
            let skipped = &batch.skipped_layers;
            self.denoiser.blocks(ctx, BlockInput { batch: &samples, image, text, skipped })
        })?;
        // Only the first rank of a sequence group has its velocities read.
        let is_unread =
            self.forward.group(Axis::Sequence).is_some_and(|group| group.rank.index > 0);
        match batch.returns_hidden || is_unread {
            true => image.per_sample(ctx),
            false => self.denoiser.head(ctx, &samples, &mut image),
        }
    }

    pub fn teacache_input(&self, sample: &DenoiseSample) -> Result<Tensor> {
        let ctx = self.forward.context(std::slice::from_ref(&sample.lora));
        self.denoiser.teacache_input(ctx, borrowed(sample))
    }

    pub fn head(&self, batch: &HeadBatch) -> Result<HeadOutput> {
        let ctx = self.forward.context(std::slice::from_ref(&batch.sample.lora));
        let samples = [borrowed(&batch.sample)];
        let mut image = self.denoiser.embed(ctx, &samples)?;
        let embedded = image.hidden(ctx)?;
        image.set_hidden(match batch.is_residual {
            true => ctx.kernels.add(&embedded, &batch.hidden)?,
            false => batch.hidden.clone(),
        });
        let velocity = self.denoiser.head(ctx, &samples, &mut image)?.swap_remove(0);
        Ok(HeadOutput { velocity, embedded })
    }

    /// Each rank takes a range of every sample's tokens through the blocks.
    fn sequence_parallel(
        &self,
        ctx: ForwardContext,
        image: &mut Tokens,
        blocks: impl FnOnce(ForwardContext, &mut Tokens) -> Result<()>,
    ) -> Result<()> {
        let has_enough = |ranks| image.spans.iter().all(|span| span.rows.len() >= ranks);
        let group = self.forward.group(Axis::Sequence);
        let Some(group) = group.filter(|group| has_enough(group.rank.size)) else {
            return blocks(ctx, image);
        };
        let mut shard = image.shard(ctx, |tokens| group.rank.shard(tokens))?;
        let lengths: Vec<_> = image.spans.iter().map(|span| span.rows.len()).collect();
        blocks(ctx.with_sequence_shard(&lengths), &mut shard)?;
        let shards = shard.per_sample(ctx)?;
        let width = shards[0].dim(1)?;
        let shape = |from: GroupRank, sample: usize| [from.shard(lengths[sample]).len(), width];
        let by_rank = group.all_to_all(vec![shards; group.rank.size], shape)?;
        let in_order = (0..image.spans.len())
            .flat_map(|sample| by_rank.iter().map(move |shards| &shards[sample]));
        image.set_hidden(ctx.kernels.concat(&in_order.collect::<Vec<_>>(), 0)?);
        Ok(())
    }

    /// Two groups of ranks take every other sample. A latent's two guidance branches are neighbours
    /// in a batch, and without guidance the latents themselves are divided.
    fn cfg_parallel(
        &self,
        samples: &[DenoiseSample],
        run: impl FnOnce(&[DenoiseSample]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let Some(group) = self.forward.group(Axis::Cfg) else { return run(samples) };
        let half: Vec<_> = samples.iter().skip(group.rank.index).step_by(2).cloned().collect();
        let outputs = if half.is_empty() { Vec::new() } else { run(&half)? };
        let inner_groups = [Axis::Tensor, Axis::Sequence].map(|axis| self.forward.group(axis));
        if inner_groups.iter().flatten().any(|inner| inner.rank.index > 0) {
            return Ok(outputs);
        }
        if group.rank.index > 0 {
            return group.send(0, &outputs).map(|()| outputs);
        }
        let halves = [outputs, group.receive(1)?];
        Ok((0..samples.len()).map(|index| halves[index % 2][index / 2].clone()).collect())
    }
}
