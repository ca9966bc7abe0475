//! The batches that a runner takes.
//!
//! A batch is generic over its tensors, and `map` converts them. To send a batch to another rank,
//! each tensor is replaced with its index in a list that travels beside the batch.

use std::collections::BTreeMap;
use std::ops::Range;

use rollflow_kernels::{ComputeDtype, Tensor};
use serde::{Deserialize, Serialize};

use crate::models::denoisers::PreparedPrompt;
use crate::weights::LoraStack;

/// One prompt, for the part of a denoiser that depends on neither the timestep nor the latent.
#[derive(Serialize, Deserialize)]
pub struct PromptBatch<T = Tensor> {
    pub expert: usize,
    /// The text encoders' outputs, by name.
    pub conditions: BTreeMap<String, T>,
    /// The latents of the images that the denoiser is conditioned on.
    pub images: Vec<T>,
    pub latent_shape: Vec<usize>,
    pub compute_dtype: ComputeDtype,
    pub lora: LoraStack,
}

/// Prompts at timesteps, for the denoiser's AdaLN modulations.
#[derive(Serialize, Deserialize)]
pub struct ModulationBatch<T = Tensor> {
    pub expert: usize,
    pub inputs: Vec<ModulationInput<T>>,
}

#[derive(Serialize, Deserialize)]
pub struct ModulationInput<T = Tensor> {
    pub timestep_features: T,
    pub pooled: Option<T>,
    pub lora: LoraStack,
}

/// Latents for one forward pass of a denoiser. They may come from any requests, and differ in size,
/// prompt, timestep and adapters.
#[derive(Serialize, Deserialize)]
pub struct DenoiseBatch<T = Tensor> {
    pub expert: usize,
    pub samples: Vec<DenoiseSample<T>>,
    /// Whether cuDNN computes the attention that suits it.
    pub uses_cudnn: bool,
    pub compute_dtype: ComputeDtype,
    /// Blocks to leave out, for skip-layer guidance.
    pub skipped_layers: Vec<usize>,
    /// Return the blocks' output instead of the velocity, for TeaCache.
    pub returns_hidden: bool,
    /// The most samples that a GPU takes in one pass. It never changes a result.
    pub pass_size: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DenoiseSample<T = Tensor> {
    pub latent: T,
    pub modulation: T,
    pub prompt: PreparedPrompt<T>,
    pub lora: LoraStack,
}

/// One sample for the denoiser's output layers alone, under TeaCache.
#[derive(Serialize, Deserialize)]
pub struct HeadBatch<T = Tensor> {
    pub expert: usize,
    pub sample: DenoiseSample<T>,
    /// The output of the blocks, or TeaCache's residual on a skipped step.
    pub hidden: T,
    pub is_residual: bool,
}

pub struct HeadOutput {
    pub velocity: Tensor,
    /// The input of the blocks.
    pub embedded: Tensor,
}

/// Tokens for one forward pass of a language model, whether they are prefilled or decoded.
#[derive(Clone, Serialize, Deserialize)]
pub struct DecodeBatch {
    pub chunks: Vec<SequenceChunk>,
    /// Each goes through the head by itself, which bounds the memory that logits take.
    pub logits: Vec<LogitsBatch>,
    pub compute_dtype: ComputeDtype,
}

/// The next tokens of one sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct SequenceChunk {
    pub token_ids: Vec<u32>,
    pub positions: Range<usize>,
    /// The sequence's pages in the KV cache.
    pub page_table: Vec<u32>,
    pub lora: LoraStack,
}

/// Tokens whose hidden states go through the language model's head.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogitsBatch {
    /// Indices among all of a [`DecodeBatch`]'s tokens.
    pub rows: Vec<u32>,
    /// One for each of `rows`.
    pub loras: Vec<LoraStack>,
}

/// Copy on write, for a page of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
}

type Convert<'a, T, U> = &'a mut dyn FnMut(&T) -> U;

impl<T> PromptBatch<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> PromptBatch<U> {
        let conditions = self.conditions.iter().map(|(name, x)| (name.clone(), convert(x)));
        PromptBatch {
            expert: self.expert,
            conditions: conditions.collect(),
            images: self.images.iter().map(convert).collect(),
            latent_shape: self.latent_shape.clone(),
            compute_dtype: self.compute_dtype,
            lora: self.lora.clone(),
        }
    }
}

impl<T> ModulationBatch<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> ModulationBatch<U> {
        let inputs = self.inputs.iter().map(|input| input.map(convert)).collect();
        ModulationBatch { expert: self.expert, inputs }
    }
}

impl<T> ModulationInput<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> ModulationInput<U> {
        ModulationInput {
            timestep_features: convert(&self.timestep_features),
            pooled: self.pooled.as_ref().map(convert),
            lora: self.lora.clone(),
        }
    }
}

impl<T> DenoiseBatch<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> DenoiseBatch<U> {
        DenoiseBatch {
            expert: self.expert,
            samples: self.samples.iter().map(|sample| sample.map(convert)).collect(),
            uses_cudnn: self.uses_cudnn,
            compute_dtype: self.compute_dtype,
            skipped_layers: self.skipped_layers.clone(),
            returns_hidden: self.returns_hidden,
            pass_size: self.pass_size,
        }
    }
}

impl<T> DenoiseSample<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> DenoiseSample<U> {
        DenoiseSample {
            latent: convert(&self.latent),
            modulation: convert(&self.modulation),
            prompt: self.prompt.map(convert),
            lora: self.lora.clone(),
        }
    }
}

impl<T> HeadBatch<T> {
    pub fn map<U>(&self, convert: Convert<T, U>) -> HeadBatch<U> {
        let Self { expert, is_residual, .. } = *self;
        let sample = self.sample.map(convert);
        HeadBatch { expert, sample, hidden: convert(&self.hidden), is_residual }
    }
}
