//! Choosing the device, and which weights go on it.

use indicatif::HumanBytes;
use rollflow_kernels::{Isa, Kernels, NoGpu, Peers};

use crate::error::{Error, ErrorKind, Result, invalid, require};
use crate::memory::DeviceBudget;
use crate::options::table::MAX_THREADS;
use crate::options::{Device, EngineOptions, KernelChoice, Offload};
use crate::pipelines::{Defaults, EXPERTS, Pipeline, is_text_encoder};
use crate::weights::{Plan, Precision};

/// Estimates leave out the allocator's rounding and the kernels that cuBLASLt loads as it goes.
const HEADROOM: f64 = 1.25;

/// How a model's weights are split between a GPU and the host.
#[derive(Clone, Copy, Default)]
pub struct Split {
    pub offloads_text_encoders: bool,
    /// The size of one expert, if they take turns on the GPU.
    pub expert_bytes: Option<f64>,
    pub gpu_bytes: f64,
}

impl Split {
    pub fn offloads(self, component: &str) -> bool {
        (self.offloads_text_encoders && is_text_encoder(component))
            || (self.expert_bytes.is_some() && EXPERTS.contains(&component))
    }
}

pub struct Hardware {
    pub kernels: Kernels,
    /// Why `auto` chose the CPU, if it did.
    pub why_cpu: Option<String>,
}

impl Hardware {
    /// The device of a node's first rank, if there are GPUs for its others too.
    pub fn open(options: &EngineOptions) -> Result<Self> {
        let (hardware, topology) = (Self::for_rank(options)?, options.parallel.topology);
        if hardware.kernels.is_gpu() && topology.world_size() > 1 {
            let (first, wanted, all) = (
                options.device.ordinal(),
                topology.ranks_per_node(),
                Kernels::gpu_count().unwrap_or(0),
            );
            require!(
                first + wanted <= all,
                "num_gpus {} needs {wanted} GPUs here from base_gpu_id {first} on, and this node has {all}",
                topology.world_size()
            );
            Peers::check_installed()
                .map_err(|error| Error::of_kernels(&error, ErrorKind::Invalid, ""))?;
        }
        Ok(hardware)
    }

    pub(super) fn for_rank(options: &EngineOptions) -> Result<Self> {
        let threads = options.threads.unwrap_or(1);
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        let cpu = |kernels, why_cpu| Ok(Self { kernels, why_cpu });
        match (options.device, options.kernels) {
            (Device::Cuda(_), KernelChoice::Reference) => {
                return Err(invalid!("the reference kernels run only on the cpu device"));
            }
            (_, KernelChoice::Reference) => {
                return cpu(
                    Kernels::Reference,
                    Some("the reference kernels run only there".to_owned()),
                );
            }
            (Device::Cpu, _) => return cpu(Kernels::Fast(Isa::best()), None),
            (Device::Auto, _) => {
                if let Err(NoGpu::Absent(why)) = Kernels::gpu_count() {
                    return cpu(Kernels::Fast(Isa::best()), Some(why));
                }
            }
            (Device::Cuda(_), _) => {}
        }
        let ordinal = options.device.ordinal();
        let kernels = Kernels::cuda(ordinal).map_err(|error| {
            let error = Error::of_kernels(&error, ErrorKind::Invalid, "");
            let other_way = if options.device == Device::Auto {
                ". To run on the CPU, pass --device cpu"
            } else {
                ""
            };
            Error::new(error.kind(), format!("cannot use cuda:{ordinal}: {error}{other_way}"))
        })?;
        if let Some(dtype) = options.dtype.filter(|&dtype| dtype != Precision::Bf16) {
            return Err(invalid!("weights on a GPU are bf16; {dtype} needs the cpu device"));
        }
        Ok(Self { kernels, why_cpu: None })
    }

    pub fn threads(options: &EngineOptions) -> Result<rayon::ThreadPool> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.thread_count()).build();
        pool.map_err(Error::no_threads)
    }

    /// For a language model, which has nothing to offload.
    pub fn whole(&self, offload: Offload, plan: &Plan) -> Result<Split> {
        require!(
            matches!(offload, Offload::Auto | Offload::None),
            "offload applies only to a diffusion model"
        );
        let gpu_bytes = plan.gpu_bytes(|_| self.kernels.is_gpu());
        DeviceBudget::new(&self.kernels).require_on_gpu(
            gpu_bytes,
            "the model",
            "use a larger GPU, tp_size or the cpu device",
        )?;
        Ok(Split { gpu_bytes, ..Split::default() })
    }

    /// It needs no weights, so a model that cannot fit is refused before it is downloaded.
    pub fn split(&self, offload: Offload, plan: &Plan, pipeline: &Pipeline) -> Result<Split> {
        require!(
            offload != Offload::IdleExpert || pipeline.experts.len() > 1,
            "offload idle-expert applies only to a model with two experts"
        );
        let room = DeviceBudget::new(&self.kernels);
        let Some(free) = room.free_on_gpu(0.0)? else { return Ok(Split::default()) };
        let (all, text) = (plan.gpu_bytes(|_| true), plan.gpu_bytes(is_text_encoder));
        let idle = plan.gpu_bytes(|name| name == EXPERTS[1]);
        let is_short =
            |weights: f64| weights + HEADROOM * default_request_bytes(pipeline) > free as f64;
        let (offloads_text_encoders, rotates) = match offload {
            Offload::None => (false, false),
            Offload::TextEncoders => (true, false),
            Offload::IdleExpert => (true, true),
            Offload::Auto => (is_short(all), idle > 0.0 && is_short(all - text)),
        };
        let gpu_bytes = all
            - if offloads_text_encoders { text } else { 0.0 }
            - if rotates { idle } else { 0.0 };
        let (spared, what) = (
            HumanBytes((text + idle) as u64),
            if idle > 0.0 { "text encoders and idle expert" } else { "text encoders" },
        );
        let advice = match all - text - idle <= free as f64 {
            true => format!("offloading would keep {spared} of {what} on the host"),
            false => format!(
                "it is too large even without its {spared} of {what}, so use a larger GPU, tp_size or the cpu device"
            ),
        };
        room.require_on_gpu(gpu_bytes, "the model", &advice)?;
        Ok(Split { offloads_text_encoders, expert_bytes: rotates.then_some(idle), gpu_bytes })
    }
}

/// The room that one sample of the model's own size is made in.
fn default_request_bytes(pipeline: &Pipeline) -> f64 {
    let Defaults { width, height, frames, extra_tokens, max_sequence_length, .. } =
        pipeline.defaults;
    pipeline.geometry.latent_shape(width, height, frames).map_or(0.0, |shape| {
        let cost = pipeline.cost(&shape, extra_tokens + max_sequence_length, 0, true);
        cost.latent + 2.0 * cost.prompt + cost.vae.max(cost.forward)
    })
}
