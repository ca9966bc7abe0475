//! Choosing the device, and which weights go on it.

use indicatif::HumanBytes;
use rollflow_kernels::{Isa, Kernels};

use super::{Device, EngineOptions, KernelChoice, Offload};
use crate::error::{Error, ErrorKind, Result, failed, invalid, require};
use crate::memory::Room;
use crate::pipelines::{Pipeline, is_text_encoder};
use crate::weights::{Plan, Precision};

const MOST_THREADS: usize = 1024;

/// Estimates leave out the allocator's rounding and the kernels that cuBLASLt loads as it goes.
const HEADROOM: f64 = 1.25;

/// How a model's weights are split between a GPU and the host.
#[derive(Clone, Copy, Default)]
pub struct Split {
    pub offloads_text_encoders: bool,
    pub gpu_bytes: f64,
}

pub struct Hardware {
    pub kernels: Kernels,
    /// Why a build that could have used a GPU did not.
    pub fallback: Option<String>,
}

impl Hardware {
    pub fn open(options: &EngineOptions) -> Result<Self> {
        let threads = options.threads.unwrap_or(1);
        require!(
            (1..=MOST_THREADS).contains(&threads),
            "threads must be from 1 to {MOST_THREADS}, not {threads}"
        );
        let cpu = |kernels, fallback| Ok(Self { kernels, fallback });
        let ordinal = match (options.device, options.kernels) {
            (Device::Cuda(_), KernelChoice::Reference) => {
                return Err(invalid!("the reference kernels run only on the cpu device"));
            }
            (device, KernelChoice::Reference) => {
                let why = "running on the CPU, as the reference kernels always do".to_owned();
                return cpu(
                    Kernels::Reference,
                    (device == Device::Auto && Kernels::sees_a_gpu()).then_some(why),
                );
            }
            (Device::Cpu, _) => return cpu(Kernels::Fast(Isa::best()), None),
            (Device::Auto, _) => 0,
            (Device::Cuda(ordinal), _) => ordinal,
        };
        let kernels = match Kernels::cuda(ordinal) {
            Ok(kernels) => kernels,
            Err(error) => {
                let error = Error::of_kernels(&error, ErrorKind::Invalid, "");
                if options.device != Device::Auto || Kernels::sees_a_gpu() {
                    return Err(error.within(format!("cannot use cuda:{ordinal}")));
                }
                let why = cfg!(feature = "cuda").then(|| format!("running on the CPU: {error}"));
                return cpu(Kernels::Fast(Isa::best()), why);
            }
        };
        if let Some(dtype) = options.dtype.filter(|&dtype| dtype != Precision::Bf16) {
            return Err(invalid!("weights on a GPU are bf16; {dtype} needs the cpu device"));
        }
        Ok(Self { kernels, fallback: None })
    }

    pub fn threads(options: &EngineOptions) -> Result<rayon::ThreadPool> {
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0)).build();
        pool.map_err(|error| failed!("cannot start threads: {error}"))
    }

    /// It needs no weights, so a model that cannot fit is refused before it is downloaded.
    pub fn split(&self, offload: Offload, plan: &Plan, pipeline: &dyn Pipeline) -> Result<Split> {
        let room = Room::new(&self.kernels);
        let Some(free) = room.on_gpu(0.0)? else { return Ok(Split::default()) };
        let (all, text) = (plan.gpu_bytes(|_| true), plan.gpu_bytes(is_text_encoder));
        let offloads_text_encoders = match offload {
            Offload::None => false,
            Offload::TextEncoders => true,
            Offload::Auto => all + HEADROOM * default_request_bytes(pipeline) > free as f64,
        };
        let gpu_bytes = if offloads_text_encoders { all - text } else { all };
        let (lean, text) = (all - text, HumanBytes(text as u64));
        let advice = match lean <= free as f64 {
            true => format!("offloading would keep {text} of text encoders on the host"),
            false => format!(
                "it is too large even without its {text} of text encoders, so use a larger GPU or the cpu device"
            ),
        };
        room.require_on_gpu(gpu_bytes, "the model", &advice)?;
        Ok(Split { offloads_text_encoders, gpu_bytes })
    }
}

/// The room that one picture of the model's own size is made in.
fn default_request_bytes(pipeline: &dyn Pipeline) -> f64 {
    let defaults = pipeline.defaults();
    pipeline.latent_shape(defaults.width, defaults.height, 1).map_or(0.0, |shape| {
        let cost =
            pipeline.cost(&shape, defaults.extra_tokens + defaults.max_sequence_length, true);
        cost.latent + cost.decode.max(cost.evaluation)
    })
}
