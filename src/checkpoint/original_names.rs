//! diffusers' and transformers' names for the tensors of VAEs and encoders in their makers' layouts.
//! Denoisers fuse and reorder layers too, so their key maps are with their pipelines.

use regex::{Captures, Regex};

use super::NamedTensors;

/// Patterns and their replacements, which are applied in turn.
type Rules = [(&'static str, &'static str)];

/// Latent Diffusion's autoencoder, which SD3 and both FLUXes have.
const KL: &Rules = &[
    (r"^(?:en|de)coder\.((?:post_)?quant_conv)", "$1"),
    (r"\.mid\.block_1", ".mid_block.resnets.0"),
    (r"\.mid\.block_2", ".mid_block.resnets.1"),
    (r"\.mid\.attn_1\.norm", ".mid_block.attentions.0.group_norm"),
    (r"\.mid\.attn_1\.proj_out", ".mid_block.attentions.0.to_out.0"),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0.to_"),
    (r"\.(up|down)\.(\d+)\.block\.", ".${1}_blocks.$2.resnets."),
    (r"\.(up|down)\.(\d+)\.(?:up|down)sample\.", ".${1}_blocks.$2.${1}samplers.0."),
    (r"\.nin_shortcut", ".conv_shortcut"),
    (r"\.norm_out", ".conv_norm_out"),
];

/// WAN's autoencoders, of which Qwen-Image has the first.
const CAUSAL: &Rules = &[
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (
        r"\.(up|down)samples\.(\d+)\.\w+samples\.\d+\.(resample|time_conv)",
        ".${1}_blocks.$2.${1}sampler.$3",
    ),
    (r"\.(up|down)samples\.(\d+)\.\w+samples\.", ".${1}_blocks.$2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.resnets\.\d+\.(resample|time_conv)", ".upsamplers.0.$1"),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
];

/// WAN's own umT5.
const UMT5: &Rules = &[
    (r"^token_embedding", "shared"),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^blocks\.", "encoder.block."),
    (r"\.norm1\.", ".layer.0.layer_norm."),
    (r"\.attn\.", ".layer.0.SelfAttention."),
    (r"\.pos_embedding\.embedding", ".layer.0.SelfAttention.relative_attention_bias"),
    (r"\.norm2\.", ".layer.1.layer_norm."),
    (r"\.ffn\.gate\.0", ".layer.1.DenseReluDense.wi_0"),
    (r"\.ffn\.fc1", ".layer.1.DenseReluDense.wi_1"),
    (r"\.ffn\.fc2", ".layer.1.DenseReluDense.wo"),
];

/// ComfyUI keeps these beside an encoder's weights, and no pipeline computes with them.
const UNUSED: [&str; 3] = ["logit_scale", "spiece_model", "tekken_model"];

pub fn rename(mut tensors: NamedTensors) -> NamedTensors {
    tensors.retain(|name, _| !UNUSED.contains(&name.as_str()));
    if tensors.contains_key("decoder.mid.attn_1.q.weight") {
        // The decoder's blocks are numbered from its output.
        let blocks = (0..).take_while(|block| {
            tensors.contains_key(&format!("decoder.up.{block}.block.0.conv1.weight"))
        });
        let last = blocks.last().unwrap_or(0);
        let reversed =
            |block: usize| Some(format!("decoder.up.{}.", usize::checked_sub(last, block)?));
        apply(renumber(tensors, r"^decoder\.up\.(\d+)\.", reversed), KL)
    } else if tensors.contains_key("decoder.middle.1.to_qkv.weight") {
        // WAN 2.1's decoder is one list, in which each block ends with its upsampler.
        let is_resnet = |index: &usize| {
            tensors.contains_key(&format!("decoder.upsamples.{index}.residual.0.gamma"))
        };
        let per_block = (0..).take_while(is_resnet).count() + 1;
        let grouped = |index: usize| {
            (per_block > 1).then(|| {
                format!("decoder.up_blocks.{}.resnets.{}.", index / per_block, index % per_block)
            })
        };
        apply(renumber(tensors, r"^decoder\.upsamples\.(\d+)\.", grouped), CAUSAL)
    } else if tensors.contains_key("blocks.0.pos_embedding.embedding.weight") {
        apply(tensors, UMT5)
    } else {
        tensors
    }
}

fn compiled(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns in this file are valid")
}

/// Replaces what `pattern` matches with what `new` makes of its number, if anything.
fn renumber<'a>(
    tensors: NamedTensors<'a>,
    pattern: &str,
    new: impl Fn(usize) -> Option<String>,
) -> NamedTensors<'a> {
    let pattern = compiled(pattern);
    let replacement =
        |found: &Captures| found[1].parse().ok().and_then(&new).unwrap_or(found[0].to_owned());
    tensors
        .into_iter()
        .map(|(name, tensor)| (pattern.replace(&name, replacement).into_owned(), tensor))
        .collect()
}

fn apply<'a>(tensors: NamedTensors<'a>, rules: &Rules) -> NamedTensors<'a> {
    let rules = Vec::from_iter(
        rules.iter().map(|&(pattern, replacement)| (compiled(pattern), replacement)),
    );
    let rename = |name: String| {
        rules.iter().fold(name, |name, (pattern, replacement)| {
            pattern.replace(&name, *replacement).into_owned()
        })
    };
    tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
}
