//! A vision model with its image processor.

use image::DynamicImage;
use rollflow_kernels::Tensor;
use serde::Deserialize;
use serde_json::Value;

use super::Components;
use super::index::{IMAGE_ENCODER, require_equal};
use super::references::{Size, fit_area};
use crate::checkpoint::{self, Checkpoint, Class};
use crate::error::{Computed, Result, from_json, require};
use crate::layers::ForwardContext;
use crate::media::{Filter, over_white, resize};
use crate::models::vision::clip::{self, ClipVision};
use crate::models::vision::qwen::{self, QwenVision};
use crate::models::vision::{ImageFeatures, VisionModel};
use crate::weights::{Component, Plan};

const PROCESSOR: Class = Class {
    settings: r#"{
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711]
    }"#,
    only: r#"{
        "do_resize": true, "do_rescale": true, "do_normalize": true, "resample": 3,
        "rescale_factor": 0.00392156862745098
    }"#,
    nested_in: Some("image_processor"),
    ..Class::EMPTY
};

const QWEN_PROCESSOR: Class = Class {
    base: Some(&PROCESSOR),
    settings: r#"{
        "size": {"shortest_edge": 3136, "longest_edge": 1003520}, "min_pixels": null,
        "max_pixels": null, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2
    }"#,
    ..PROCESSOR
};

const CLIP_PROCESSOR: Class = Class {
    base: Some(&PROCESSOR),
    settings: r#"{"size": {"shortest_edge": 224}, "do_center_crop": true}"#,
    only: r#"{"do_center_crop": false}"#,
    ..PROCESSOR
};

#[derive(Deserialize)]
pub struct Processor {
    image_mean: [f32; 3],
    image_std: [f32; 3],
    size: Value,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    patch_size: Option<usize>,
    merge_size: Option<usize>,
    temporal_patch_size: Option<usize>,
}

impl checkpoint::Config for Processor {
    fn check(&self) -> Result<()> {
        require!(self.image_std.iter().all(|&std| std > 0.0), "image_std must be above 0");
        Ok(())
    }
}

impl Processor {
    /// transformers 5 saves it within the whole processor's file, and 4 in a file of its own.
    fn open(folder: &Checkpoint, class: &Class) -> Result<Self> {
        const WHOLE: &str = "processor_config.json";
        let whole: Value = folder.optional_json(WHOLE)?.unwrap_or_default();
        let is_nested = whole["image_processor"].is_object();
        folder.config_of(if is_nested { WHOLE } else { "preprocessor_config.json" }, class)
    }

    fn size(&self, key: &str) -> Result<usize> {
        from_json(self.size[key].clone())
            .map_err(|error| error.within(format!("the image processor's size.{key}")))
    }

    pub fn for_qwen(folder: &Checkpoint, config: &qwen::Config) -> Result<(Self, Sizing)> {
        let processor = Self::open(folder, &QWEN_PROCESSOR)?;
        for (key, given, size) in [
            ("patch_size", processor.patch_size, config.patch_size),
            ("merge_size", processor.merge_size, config.spatial_merge_size),
            ("temporal_patch_size", processor.temporal_patch_size, config.temporal_patch_size),
        ] {
            let key = format!("the processor's {key}");
            require_equal([(&key, given.unwrap_or(0)), ("the vision tower's", size)])?;
        }
        let min_pixels =
            processor.min_pixels.map_or_else(|| processor.size("shortest_edge"), Ok)?;
        let max_pixels = processor.max_pixels.map_or_else(|| processor.size("longest_edge"), Ok)?;
        require!(
            (1..=max_pixels.min(1 << 24)).contains(&min_pixels),
            "the processor's min_pixels (size.shortest_edge) must be from 1 to its max_pixels"
        );
        Ok((processor, Sizing::Tokens { side: config.token_side(), min_pixels, max_pixels }))
    }
}

/// The size that a processor gives an image.
#[derive(Clone, Copy)]
pub enum Sizing {
    Square(usize),
    /// Qwen's `smart_resize`: the nearest whole tokens of this side, within these bounds.
    Tokens {
        side: usize,
        min_pixels: usize,
        max_pixels: usize,
    },
}

impl Sizing {
    fn of(self, (width, height): Size) -> Size {
        let (side, min_pixels, max_pixels) = match self {
            Self::Square(side) => return (side, side),
            Self::Tokens { side, min_pixels, max_pixels } => (side, min_pixels, max_pixels),
        };
        let sides = |in_tokens: &dyn Fn(f64) -> f64| {
            [width, height].map(|length| in_tokens(length as f64) as usize * side)
        };
        let (pixels, token) = ((width * height) as f64, side as f64);
        let nearest = sides(&|length| (length / token).round_ties_even());
        let shrink = (pixels / max_pixels as f64).sqrt();
        let enlarge = (min_pixels as f64 / pixels).sqrt();
        let [width, height] = match nearest[0] * nearest[1] {
            area if area > max_pixels => {
                sides(&|length| (length / shrink / token).floor().max(1.0))
            }
            area if area < min_pixels => sides(&|length| (length * enlarge / token).ceil()),
            _ => nearest,
        };
        (width, height)
    }
}

pub struct VisionEncoder {
    model: Box<dyn VisionModel>,
    processor: Processor,
    sizing: Sizing,
    /// The processor gets the source at the area of this square. Otherwise it gets the VAE's image.
    resolution: Option<usize>,
}

impl VisionEncoder {
    pub fn qwen(
        model: QwenVision,
        (processor, sizing): (Processor, Sizing),
        resolution: Option<usize>,
    ) -> Self {
        Self { model: Box::new(model), processor, sizing, resolution }
    }

    /// `image_dim` is the size that the denoiser expects.
    pub fn clip(components: &Components, image_dim: usize, plan: &mut Plan) -> Result<Self> {
        let class = components.class_of(IMAGE_ENCODER, &[&clip::WITH_PROJECTION, &clip::CLASS])?;
        let config: clip::Config = components.config(IMAGE_ENCODER, class)?;
        require_equal([
            ("image_encoder's hidden_size", config.hidden_size),
            ("the transformer's image_dim", image_dim),
        ])?;
        let folder = components.checkpoint.folder("image_processor");
        let processor = Processor::open(&folder, &CLIP_PROCESSOR)?;
        for key in ["height", "width"] {
            require_equal([
                (&format!("the image processor's size.{key}"), processor.size(key)?),
                ("image_encoder's image_size", config.image_size),
            ])?;
        }
        let component = Component::transformers(IMAGE_ENCODER, class, clip::published_name);
        let model = Box::new(plan.component(component, |scope| ClipVision::new(scope, &config)));
        Ok(Self { model, processor, sizing: Sizing::Square(config.image_size), resolution: None })
    }

    fn input_size(&self, source: Size, vae_size: Size) -> Size {
        self.resolution.map_or(vae_size, |resolution| fit_area(source, resolution))
    }

    /// How many tokens an image adds to a prompt.
    pub fn num_tokens(&self, source: Size, vae_size: Size) -> usize {
        let (width, height) = self.sizing.of(self.input_size(source, vae_size));
        match self.sizing {
            Sizing::Square(_) => 0,
            Sizing::Tokens { side, .. } => width * height / side.pow(2),
        }
    }

    /// `vae_size` is the size at which the VAE encodes `source`.
    pub fn encode(
        &self,
        ctx: ForwardContext,
        source: DynamicImage,
        vae_size: Size,
    ) -> Result<ImageFeatures> {
        let size = self.input_size((source.width() as usize, source.height() as usize), vae_size);
        let opaque = over_white(resize(source, size, Filter::Lanczos));
        let (width, height) = self.sizing.of(size);
        let bytes = resize(opaque.into(), (width, height), Filter::Bicubic).into_bytes();
        let Processor { image_mean, image_std, .. } = self.processor;
        let normalised = bytes.iter().zip((0..3).cycle()).map(|(&value, channel)| {
            (f32::from(value) / 255.0 - image_mean[channel]) / image_std[channel]
        });
        let image = Tensor::vector(normalised).and_then(|x| x.reshape((height, width, 3)));
        image.and_then(|image| self.model.forward(ctx, &image)).computed()
    }
}
