//! What a single file holds, as told by its tensors. Its name says nothing.

use std::collections::BTreeSet;

use super::{Class, NamedTensors};
use crate::error::{Result, invalid, require};

pub struct Kind {
    pub name: &'static str,
    is_denoiser: bool,
    /// A tensor whose name starts with any of these shows the kind.
    marks: &'static [&'static str],
    /// The classes that can load it have one of these in their names.
    classes: &'static [&'static str],
}

const fn kind(
    name: &'static str,
    classes: &'static [&'static str],
    marks: &'static [&'static str],
) -> Kind {
    Kind { name, is_denoiser: false, marks, classes }
}

const fn denoiser(
    name: &'static str,
    classes: &'static [&'static str],
    marks: &'static [&'static str],
) -> Kind {
    Kind { is_denoiser: true, ..kind(name, classes, marks) }
}

const SD3: &str = "an SD3 denoiser";
const FLUX: &str = "a FLUX.1 denoiser";
const FLUX2: &str = "a FLUX.2 denoiser";
const QWEN_IMAGE: &str = "a Qwen-Image denoiser";
const WAN: &str = "a WAN denoiser";
pub(super) const LANGUAGE_MODEL: &str = "a language model";

/// Each by its maker's names, and then by diffusers'. The first match counts.
#[rustfmt::skip]
const KINDS: [Kind; 12] = [
    denoiser(SD3, &["SD3Transformer"], &["joint_blocks.", "pos_embed.proj."]),
    denoiser(FLUX2, &["Flux2Transformer"], &["single_stream_modulation.lin"]),
    denoiser(FLUX, &["FluxTransformer"], &["double_blocks.0.img_mod.", "single_transformer_blocks.0.proj_mlp."]),
    denoiser(QWEN_IMAGE, &["QwenImageTransformer"], &["txt_norm.weight"]),
    denoiser("a Qwen-Image-2.1 denoiser", &["QwenImage21Transformer"], &["txt_in.text_norm."]),
    denoiser("a Z-Image denoiser", &["ZImageTransformer"], &["cap_pad_token"]),
    denoiser(WAN, &["WanTransformer"], &["head.modulation", "condition_embedder.time_proj."]),
    kind("a VAE", &["Autoencoder"], &["decoder.conv_in.", "decoder.conv1."]),
    kind("a CLIP text encoder", &["CLIPText"], &["text_model.embeddings.", "embeddings.token_embedding."]),
    kind("a CLIP vision encoder", &["CLIPVision"], &["vision_model.embeddings.", "embeddings.class_embedding"]),
    kind("a T5 text encoder", &["T5"], &["encoder.block.", "enc.blk.", "blocks.0.pos_embedding."]),
    kind(LANGUAGE_MODEL, &["For", "Qwen3Model"], &["model.layers.", "model.language_model.", "language_model.", "layers.", "blk."]),
];

const DENOISER_PREFIXES: [&str; 2] = ["model.diffusion_model.", "diffusion_model."];
const VAE_PREFIXES: [&str; 2] = ["vae.", "first_stage_model."];
const CLIP_L: &str = "text_encoders.clip_l.transformer.";
const CLIP_G: &str = "text_encoders.clip_g.transformer.";

/// One model in a file.
pub struct Part {
    /// Empty if the file has no other.
    pub prefix: String,
    /// `None` if it is not one that we know.
    pub kind: Option<&'static Kind>,
}

fn under<'a>(tensors: &'a NamedTensors, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let from =
        tensors.range::<str, _>((std::ops::Bound::Included(prefix), std::ops::Bound::Unbounded));
    from.map_while(move |(name, _)| name.strip_prefix(prefix))
}

fn has(tensors: &NamedTensors, prefix: &str, start: &str) -> bool {
    under(tensors, &format!("{prefix}{start}")).next().is_some()
}

pub fn parts(tensors: &NamedTensors) -> Vec<Part> {
    let encoders = under(tensors, "text_encoders.").filter_map(|name| {
        Some(format!("text_encoders.{}.transformer.", name.split_once(".transformer.")?.0))
    });
    let known =
        DENOISER_PREFIXES.iter().chain(&VAE_PREFIXES).filter(|prefix| has(tensors, prefix, ""));
    let mut prefixes: Vec<String> = known.map(|&prefix| prefix.to_owned()).collect();
    prefixes.extend(encoders.collect::<BTreeSet<_>>());
    if prefixes.is_empty() {
        prefixes.push(String::new());
    }
    let part = |prefix: String| {
        let kind =
            KINDS.iter().find(|kind| kind.marks.iter().any(|mark| has(tensors, &prefix, mark)));
        Part { prefix, kind }
    };
    prefixes.into_iter().map(part).collect()
}

impl Part {
    pub fn name(&self) -> &'static str {
        self.kind.map_or("a model that rollflow does not know", |kind| kind.name)
    }

    pub fn is_denoiser(&self) -> bool {
        self.kind.is_some_and(|kind| kind.is_denoiser)
    }

    /// SD3's second text encoder is the larger CLIP.
    pub fn suits(&self, component: &str, class: &Class) -> bool {
        let other_clip = if component.ends_with("_2") { CLIP_L } else { CLIP_G };
        let classes = self.kind.map_or(&[][..], |kind| kind.classes);
        self.prefix != other_clip && classes.iter().any(|name| class.name.contains(name))
    }

    /// The repository that has the configurations, tokenizers and other components for this denoiser.
    pub fn base_model(&self, tensors: &NamedTensors) -> Result<&'static str> {
        let mentions = |word: &str| under(tensors, &self.prefix).any(|name| name.contains(word));
        let patches = tensors.get(&format!("{}patch_embedding.bias", self.prefix));
        let inputs = ["img_in", "x_embedder"]
            .iter()
            .find_map(|name| tensors.get(&format!("{}{name}.weight", self.prefix))?.shape.get(1));
        Ok(match (self.name(), patches.map(|bias| bias.shape)) {
            (SD3, _) if mentions(".attn2.") => "stabilityai/stable-diffusion-3.5-medium",
            (SD3, _) if mentions(".ln_q.") || mentions(".norm_q.") => {
                "stabilityai/stable-diffusion-3.5-large"
            }
            (SD3, _) => "stabilityai/stable-diffusion-3-medium-diffusers",
            (FLUX, _) if inputs == Some(&384) => "black-forest-labs/FLUX.1-Fill-dev",
            (FLUX, _) if mentions("guidance_") => "black-forest-labs/FLUX.1-dev",
            (FLUX, _) => "black-forest-labs/FLUX.1-schnell",
            (FLUX2, _) if mentions("guidance_in") || mentions("guidance_embedder") => {
                "black-forest-labs/FLUX.2-dev"
            }
            (QWEN_IMAGE, _) if mentions("__index_timestep_zero__") => "Qwen/Qwen-Image-Edit-2511",
            (QWEN_IMAGE, _) => "Qwen/Qwen-Image",
            (WAN, Some([1536])) => "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
            (WAN, Some([3072])) => "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
            (name, _) => {
                return Err(invalid!(
                    "it holds {name}, whose tensors do not say which model it belongs to; \
                     name that with --model, and this file with --transformer-path"
                ));
            }
        })
    }
}

/// An adapter's keys start with its layers' names, so it could pass for a model with tensors missing.
pub(super) fn refuse_adapter(tensors: &NamedTensors) -> Result<()> {
    const MARKS: [&str; 4] = [".lora_", ".lora.", ".lokr_", ".hada_"];
    let is_adapter = tensors.keys().any(|name| MARKS.iter().any(|mark| name.contains(mark)));
    require!(!is_adapter, "it holds an adapter; give it with --lora");
    Ok(())
}

/// The part that a component loads. A lone part of an unknown kind is let through, so that the error
/// names a tensor.
pub(super) fn select(tensors: &NamedTensors, component: &str, class: &Class) -> Result<Part> {
    refuse_adapter(tensors)?;
    let mut parts = parts(tensors);
    let names = Vec::from_iter(parts.iter().map(Part::name)).join(", ");
    let is_lone = parts.len() == 1;
    parts.retain(|part| part.suits(component, class) || (is_lone && part.kind.is_none()));
    require!(parts.len() == 1, "it holds {names}, but the model's {component} is a {}", class.name);
    Ok(parts.remove(0))
}
