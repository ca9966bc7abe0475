//! Which weights stay on the host when a model is too large for its GPU.

use std::collections::{HashMap, HashSet};

use indicatif::HumanBytes;
use rollflow_kernels::Kernels;

use crate::error::{Result, require};
use crate::memory::DeviceBudget;
use crate::options::Offload;
use crate::pipelines::{Defaults, EXPERTS, Pipeline, is_text_encoder};
use crate::weights::{Component, Layout, Location, Parameter, Plan};

/// Estimates leave out the allocator's rounding and the kernels that cuBLASLt loads as it goes.
const HEADROOM: f64 = 1.25;

/// It needs no weights, so a model that cannot fit is refused before it is downloaded.
#[derive(Default)]
pub struct OffloadPlan {
    offloads_text_encoders: bool,
    /// The size of one expert, if only the one at work is on the GPU.
    pub expert_bytes: Option<f64>,
    /// The names of the denoisers' weights that stream from the host.
    streamed: HashSet<String>,
    /// The size of the largest block, if any weights stream.
    pub block_bytes: Option<f64>,
    /// What a pass takes for copies of weights: those that stream, and quantized ones that it widens.
    pub working_bytes: f64,
    /// With `working_bytes`.
    pub gpu_bytes: f64,
}

impl OffloadPlan {
    pub fn location(&self, component: &Component, parameter: &Parameter) -> Location {
        let is_denoiser = EXPERTS.contains(&component.name);
        match () {
            () if is_denoiser && self.streamed.contains(&parameter.name) => Location::Streamed,
            () if is_denoiser && self.expert_bytes.is_some() => Location::Offloaded,
            () if is_text_encoder(component.name) && self.offloads_text_encoders => {
                Location::Offloaded
            }
            () => Location::Gpu,
        }
    }

    /// As `--offload` has it.
    fn name(&self) -> &'static str {
        match self {
            Self { block_bytes: Some(_), .. } => "layers",
            Self { expert_bytes: Some(_), .. } => "idle-expert",
            Self { offloads_text_encoders: true, .. } => "text-encoders",
            _ => "none",
        }
    }

    pub fn for_language_model(kernels: &Kernels, offload: Offload, plan: &Plan) -> Result<Self> {
        let is_forced = !matches!(offload, Offload::Auto | Offload::None);
        require!(!is_forced, "offload applies only to a diffusion model");
        if !kernels.is_gpu() {
            return Ok(Self::default());
        }
        let working_bytes = widened_bytes(plan);
        let gpu_bytes = plan.gpu_bytes(|_| true) + working_bytes;
        let advice = "use quantization, a larger GPU, tp_size or the cpu device";
        DeviceBudget::new(kernels).require_on_gpu(gpu_bytes, "the model", advice)?;
        Ok(Self { working_bytes, gpu_bytes, ..Self::default() })
    }

    pub fn for_pipeline(
        kernels: &Kernels,
        offload: Offload,
        plan: &Plan,
        pipeline: &Pipeline,
    ) -> Result<Self> {
        let has_experts = pipeline.experts.len() > 1;
        require!(
            offload != Offload::IdleExpert || has_experts,
            "offload idle-expert applies only to a model with two experts"
        );
        let budget = DeviceBudget::new(kernels);
        let Some(free) = budget.free_on_gpu(0.0)? else { return Ok(Self::default()) };
        let free = free as f64;
        let room = free - HEADROOM * default_request_bytes(pipeline);
        let with = |offload| Self::new(plan, offload, 0.0);
        let resident = with(if has_experts { Offload::IdleExpert } else { Offload::TextEncoders });
        let streaming = with(Offload::Layers);
        let advice = if resident.gpu_bytes <= free {
            let spared = HumanBytes((with(Offload::None).gpu_bytes - resident.gpu_bytes) as u64);
            let what = if has_experts { "text encoders and idle expert" } else { "text encoders" };
            format!("offloading would keep {spared} of {what} on the host")
        } else if streaming.gpu_bytes <= free {
            "offload layers would stream its blocks from the host".to_owned()
        } else {
            "it is too large even without its blocks and text encoders, so use a larger GPU or the cpu device".to_owned()
        };
        let lighter = [Offload::None, Offload::TextEncoders]
            .map(with)
            .into_iter()
            .find(|plan| plan.gpu_bytes <= room);
        // Streaming is slow, so it must make a default request fit, or else the model.
        let must_stream =
            resident.gpu_bytes > if streaming.gpu_bytes <= room { room } else { free };
        let chosen = match (offload, lighter) {
            (Offload::Auto, Some(lighter)) => lighter,
            // Half of what is left holds blocks, and half is for larger requests.
            (Offload::Auto, None) if must_stream => {
                Self::new(plan, Offload::Layers, (room - streaming.gpu_bytes).max(0.0) / 2.0)
            }
            (Offload::Auto, None) => resident,
            (given, _) => with(given),
        };
        budget.require_on_gpu(chosen.gpu_bytes, "the model", &advice)?;
        if offload == Offload::Auto {
            tracing::info!(offload = chosen.name(), on_gpu = %HumanBytes(chosen.gpu_bytes as u64), "planned the GPU's memory");
        }
        Ok(chosen)
    }

    /// With `Offload::Layers`, about `kept_bytes` of the blocks stay on the GPU.
    fn new(plan: &Plan, offload: Offload, kept_bytes: f64) -> Self {
        let experts = EXPERTS.map(|expert| plan.gpu_bytes(|name| name == expert));
        let mut new = Self {
            offloads_text_encoders: offload != Offload::None,
            expert_bytes: (offload == Offload::IdleExpert).then_some(experts[0].max(experts[1])),
            working_bytes: widened_bytes(plan),
            ..Self::default()
        };
        if offload == Offload::Layers {
            new.stream_blocks(plan, kept_bytes);
        }
        let resident = parameters(plan)
            .filter(|(component, parameter)| new.location(component, parameter) == Location::Gpu);
        let resident: f64 = resident.map(|(_, parameter)| parameter.gpu_bytes()).sum();
        Self { gpu_bytes: resident + new.expert_bytes.unwrap_or(0.0) + new.working_bytes, ..new }
    }

    /// The weights that are kept lie evenly among the others, so that the bus is never idle for long.
    fn stream_blocks(&mut self, plan: &Plan, kept_bytes: f64) {
        let in_blocks = || {
            parameters(plan).filter(|(component, parameter)| {
                EXPERTS.contains(&component.name) && parameter.is_block_matrix()
            })
        };
        let mut blocks = HashMap::<_, f64>::new();
        for (component, parameter) in in_blocks() {
            *blocks.entry((component.name, parameter.block())).or_default() +=
                parameter.gpu_bytes();
        }
        let kept_share = kept_bytes / blocks.values().sum::<f64>();
        let mut credit = 0.0;
        for (_, parameter) in in_blocks().filter(|(component, _)| component.name == EXPERTS[0]) {
            credit += kept_share * parameter.gpu_bytes();
            match credit >= parameter.gpu_bytes() {
                true => credit -= parameter.gpu_bytes(),
                false => drop(self.streamed.insert(parameter.name.clone())),
            }
        }
        let block = blocks.into_values().fold(0.0, f64::max);
        self.block_bytes = Some(block);
        // One block is at work, and the next is on its way.
        self.working_bytes += 2.0 * block;
    }
}

fn parameters(plan: &Plan) -> impl Iterator<Item = (&Component, &Parameter)> {
    plan.components.iter().flat_map(|(component, parameters)| {
        parameters.iter().map(move |parameter| (component, parameter))
    })
}

/// What one launch widens of quantized weights, for a GEMM of many rows.
fn widened_bytes(plan: &Plan) -> f64 {
    let quantized = parameters(plan)
        .map(|(_, parameter)| parameter)
        .filter(|parameter| parameter.quantization.is_some());
    let widened = quantized.map(|parameter| {
        let weights_in_launch = match parameter.layout {
            Layout::Filter => 128,
            Layout::Matrix if parameter.block().is_some() => 2,
            Layout::Matrix => 1,
            Layout::Vector | Layout::Embedding => 0,
        };
        2 * weights_in_launch * parameter.partition.local().len() * parameter.shape[1]
    });
    widened.max().unwrap_or(0) as f64
}

/// The working memory of one sample at the model's default size.
fn default_request_bytes(pipeline: &Pipeline) -> f64 {
    let Defaults { width, height, frames, extra_tokens, max_sequence_length, .. } =
        pipeline.defaults;
    pipeline.geometry.latent_shape(width, height, frames).map_or(0.0, |shape| {
        let cost = pipeline.cost(&shape, extra_tokens + max_sequence_length, &[], true);
        cost.latent + 2.0 * cost.prompt + cost.graph + cost.vae.max(cost.forward)
    })
}
