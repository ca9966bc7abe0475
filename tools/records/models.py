"""What the published checkpoints' configuration files say, as far as it bears on a result."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

Config = dict[str, Any]


def merged(config: Config, changes: Config) -> Config:
    """A language model's keys go wherever `config` keeps them."""
    if "text_config" not in config:
        return config | changes
    outer = {key: value for key, value in changes.items() if key.endswith(("_config", "_id"))}
    inner = {key: value for key, value in changes.items() if key not in outer}
    return config | outer | {"text_config": config["text_config"] | inner}


@dataclass(frozen=True)
class Model:
    pipeline: str
    scheduler: Config
    components: dict[str, Config]
    settings: Config = field(default_factory=dict)
    # Each image processor's folder and configuration.
    processors: dict[str, Config] = field(default_factory=dict)

    def changed(self, changes: dict[str, Config]) -> "Model":
        """Both experts take what is given for `transformer`."""
        changes = changes | {"transformer_2": changes.get("transformer", {})}
        components, processors = (
            {name: merged(config, changes.get(name, {})) for name, config in configs.items()}
            for configs in (self.components, self.processors)
        )
        return replace(self, components=components, processors=processors)

    def without(self, *names: str) -> "Model":
        return replace(
            self, components={k: v for k, v in self.components.items() if k not in names}
        )


def statistics(channels: int) -> Config:
    """Stand-ins for a VAE's own, which differ from channel to channel as those do."""
    return {
        "z_dim": channels,
        "latents_mean": [round(math.sin(index), 2) for index in range(channels)],
        "latents_std": [round(1.6 + math.cos(index), 2) for index in range(channels)],
    }


CLIP_L: Config = {
    "architectures": ["CLIPTextModelWithProjection"],
    "model_type": "clip_text_model",
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "quick_gelu",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 77,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "projection_dim": 768,
    "vocab_size": 49408,
}
CLIP_G: Config = CLIP_L | {
    "hidden_act": "gelu",
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 20,
    "num_hidden_layers": 32,
    "projection_dim": 1280,
}
T5_XXL: Config = {
    "architectures": ["T5EncoderModel"],
    "model_type": "t5",
    "d_ff": 10240,
    "d_kv": 64,
    "d_model": 4096,
    "feed_forward_proj": "gated-gelu",
    "layer_norm_epsilon": 1e-6,
    "num_heads": 64,
    "num_layers": 24,
    "relative_attention_max_distance": 128,
    "relative_attention_num_buckets": 32,
    "tie_word_embeddings": False,
    "vocab_size": 32128,
}
VAE: Config = {
    "_class_name": "AutoencoderKL",
    "act_fn": "silu",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "latent_channels": 16,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "sample_size": 1024,
    "scaling_factor": 1.5305,
    "shift_factor": 0.0609,
    "use_post_quant_conv": False,
    "use_quant_conv": False,
}
SD3_MEDIUM: Config = {
    "_class_name": "SD3Transformer2DModel",
    "attention_head_dim": 64,
    "caption_projection_dim": 1536,
    "in_channels": 16,
    "joint_attention_dim": 4096,
    "num_attention_heads": 24,
    "num_layers": 24,
    "out_channels": 16,
    "patch_size": 2,
    "pooled_projection_dim": 2048,
    "pos_embed_max_size": 192,
    "sample_size": 128,
}
SD3: dict[str, Config] = {
    "sd3-medium": SD3_MEDIUM,
    "sd3.5-medium": SD3_MEDIUM
    | {"qk_norm": "rms_norm", "pos_embed_max_size": 384, "dual_attention_layers": list(range(13))},
    "sd3.5-large": SD3_MEDIUM
    | {
        "qk_norm": "rms_norm",
        "caption_projection_dim": 2432,
        "num_attention_heads": 38,
        "num_layers": 38,
    },
}
EULER: Config = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "num_train_timesteps": 1000,
    "shift": 3.0,
}


SD3_ENCODERS = {"text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "text_encoder_3": T5_XXL}
MODELS = {
    name: Model(
        "StableDiffusion3Pipeline", EULER, SD3_ENCODERS | {"transformer": config, "vae": VAE}
    )
    for name, config in SD3.items()
}

DYNAMIC: Config = EULER | {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 256,
    "base_shift": 0.5,
    "max_image_seq_len": 4096,
    "max_shift": 1.15,
}
HEADS: Config = {"attention_head_dim": 128, "num_attention_heads": 24}
FLUX: Config = HEADS | {
    "_class_name": "FluxTransformer2DModel",
    "guidance_embeds": True,
    "in_channels": 64,
    "joint_attention_dim": 4096,
    "num_layers": 19,
    "num_single_layers": 38,
    "patch_size": 1,
    "pooled_projection_dim": 768,
}
MODELS["flux.1-dev"] = Model(
    "FluxPipeline",
    DYNAMIC,
    {
        "text_encoder": CLIP_L | {"architectures": ["CLIPTextModel"]},
        "text_encoder_2": T5_XXL,
        "transformer": FLUX,
        "vae": VAE | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
    },
)
MODELS["flux.1-schnell"] = replace(
    MODELS["flux.1-dev"].changed({"transformer": {"guidance_embeds": False}}),
    scheduler=DYNAMIC | {"shift": 1.0, "use_dynamic_shifting": False},
)

QWEN: Config = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "use_sliding_window": False,
    "tie_word_embeddings": False,
}
QWEN3_4B: Config = QWEN | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "vocab_size": 151936,
}
KLEIN: Config = HEADS | {
    "_class_name": "Flux2Transformer2DModel",
    "axes_dims_rope": [32, 32, 32, 32],
    "eps": 1e-6,
    "guidance_embeds": False,
    "in_channels": 128,
    "joint_attention_dim": 7680,
    "mlp_ratio": 3.0,
    "num_layers": 5,
    "num_single_layers": 20,
    "out_channels": None,
    "patch_size": 1,
    "rope_theta": 2000,
    "timestep_guidance_channels": 256,
}
KLEIN_VAE: Config = {key: value for key, value in VAE.items() if not key.endswith("_factor")} | {
    "_class_name": "AutoencoderKLFlux2",
    "batch_norm_eps": 1e-4,
    "latent_channels": 32,
    "patch_size": [2, 2],
    "use_post_quant_conv": True,
    "use_quant_conv": True,
}
MODELS["klein-base-4b"] = Model(
    "Flux2KleinPipeline",
    DYNAMIC,
    {"text_encoder": QWEN3_4B, "transformer": KLEIN, "vae": KLEIN_VAE},
)
MODELS["klein-base-9b"] = MODELS["klein-base-4b"].changed(
    {
        "text_encoder": {
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "tie_word_embeddings": False,
        },
        "transformer": {"joint_attention_dim": 12288, "num_attention_heads": 32}
        | {"num_layers": 8, "num_single_layers": 24},
    }
)
for size in ("4b", "9b"):
    MODELS[f"klein-{size}"] = replace(MODELS[f"klein-base-{size}"], settings={"is_distilled": True})

QWEN_VL: Config = QWEN | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_hidden_layers": 28,
    "num_key_value_heads": 4,
    "rope_scaling": {"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
    "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    "vocab_size": 152064,
}
CAUSAL_VAE: Config = statistics(16) | {
    "_class_name": "AutoencoderKLWan",
    "attn_scales": [],
    "base_dim": 96,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
}
QWEN_IMAGE: Config = HEADS | {
    "_class_name": "QwenImageTransformer2DModel",
    "axes_dims_rope": [16, 56, 56],
    "guidance_embeds": False,
    "in_channels": 64,
    "joint_attention_dim": 3584,
    "num_layers": 60,
    "out_channels": 16,
    "patch_size": 2,
    "pooled_projection_dim": 768,
}
MODELS["qwen-image"] = Model(
    "QwenImagePipeline",
    DYNAMIC | {"max_image_seq_len": 8192, "max_shift": 0.9, "shift": 1.0, "shift_terminal": 0.02},
    {
        "text_encoder": QWEN_VL,
        "transformer": QWEN_IMAGE,
        "vae": CAUSAL_VAE | {"_class_name": "AutoencoderKLQwenImage"},
    },
)

UNIPC: Config = {
    "_class_name": "UniPCMultistepScheduler",
    "disable_corrector": [],
    "final_sigmas_type": "zero",
    "flow_shift": 3.0,
    "lower_order_final": True,
    "num_train_timesteps": 1000,
    "predict_x0": True,
    "prediction_type": "flow_prediction",
    "solver_order": 2,
    "solver_p": None,
    "solver_type": "bh2",
    "thresholding": False,
    "timestep_spacing": "linspace",
    "use_flow_sigmas": True,
}
UMT5: Config = T5_XXL | {
    "architectures": ["UMT5EncoderModel"],
    "model_type": "umt5",
    "vocab_size": 256384,
}
WAN: Config = {
    "_class_name": "WanTransformer3DModel",
    "attention_head_dim": 128,
    "cross_attn_norm": True,
    "eps": 1e-6,
    "ffn_dim": 13824,
    "freq_dim": 256,
    "image_dim": None,
    "in_channels": 16,
    "num_attention_heads": 40,
    "num_layers": 40,
    "out_channels": 16,
    "patch_size": [1, 2, 2],
    "qk_norm": "rms_norm_across_heads",
    "rope_max_seq_len": 1024,
    "text_dim": 4096,
}
WAN_PARTS = {"text_encoder": UMT5, "transformer": WAN, "vae": CAUSAL_VAE}
MODELS["wan2.1-14b"] = Model("WanPipeline", UNIPC, WAN_PARTS)
MODELS["wan2.1-1.3b"] = MODELS["wan2.1-14b"].changed(
    {"transformer": {"ffn_dim": 8960, "num_attention_heads": 12, "num_layers": 30}}
)
MODELS["wan2.2-t2v-a14b"] = Model(
    "WanPipeline", UNIPC, WAN_PARTS | {"transformer_2": WAN}, {"boundary_ratio": 0.875}
)
MODELS["wan2.2-i2v-a14b"] = replace(
    MODELS["wan2.2-t2v-a14b"].changed({"transformer": {"in_channels": 36}}),
    pipeline="WanImageToVideoPipeline",
    settings={
        "boundary_ratio": 0.9,
        "image_encoder": [None, None],
        "image_processor": [None, None],
    },
)
MODELS["wan2.2-ti2v-5b"] = Model(
    "WanPipeline",
    UNIPC | {"flow_shift": 5.0},
    WAN_PARTS,
    {"boundary_ratio": None, "expand_timesteps": True, "transformer_2": [None, None]},
).changed(
    {
        "transformer": {"ffn_dim": 14336, "num_attention_heads": 24, "num_layers": 30}
        | {"in_channels": 48, "out_channels": 48},
        "vae": statistics(48)
        | {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True, "patch_size": 2}
        | {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16},
    }
)

FLUX_DEV = MODELS["flux.1-dev"]
MODELS["flux.1-kontext"] = replace(FLUX_DEV, pipeline="FluxKontextPipeline")
MODELS["flux.1-fill"] = replace(FLUX_DEV, pipeline="FluxFillPipeline").changed(
    {"transformer": {"in_channels": 384, "out_channels": 64}}
)

MISTRAL: Config = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "mistral",
        "head_dim": 128,
        "hidden_size": 5120,
        "intermediate_size": 32768,
        "num_attention_heads": 32,
        "num_hidden_layers": 40,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e9,
        "sliding_window": None,
        "vocab_size": 131072,
    },
    "vision_config": {"model_type": "pixtral", "hidden_size": 1024, "patch_size": 14},
}
FLUX2: Config = {key: value for key, value in KLEIN.items() if key != "guidance_embeds"}
FLUX2 |= {"joint_attention_dim": 15360, "num_attention_heads": 48}
FLUX2 |= {"num_layers": 8, "num_single_layers": 48}
MODELS["flux.2-dev"] = Model(
    "Flux2Pipeline",
    DYNAMIC,
    {"text_encoder": MISTRAL, "transformer": FLUX2, "vae": KLEIN_VAE},
    {"tokenizer": ["transformers", "PixtralProcessor"]},
    {"tokenizer": {"image_processor_type": "PixtralImageProcessorFast"}},
)

CLIP_STATISTICS: Config = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
}
QWEN_PROCESSOR: Config = CLIP_STATISTICS | {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "max_pixels": 12845056,
    "min_pixels": 3136,
    "merge_size": 2,
    "patch_size": 14,
    "temporal_patch_size": 2,
}
MODELS["qwen-image-edit"] = replace(
    MODELS["qwen-image"],
    pipeline="QwenImageEditPipeline",
    settings={"processor": ["transformers", "Qwen2VLProcessor"]},
    processors={"processor": QWEN_PROCESSOR},
)
MODELS["qwen-image-edit-2509"] = replace(
    MODELS["qwen-image-edit"], pipeline="QwenImageEditPlusPipeline"
)
MODELS["qwen-image-edit-2511"] = MODELS["qwen-image-edit-2509"].changed(
    {"transformer": {"zero_cond_t": True}}
)

QWEN3_VL: Config = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "text_config": {
        "model_type": "qwen3_vl_text",
        "head_dim": 128,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "rope_scaling": {"mrope_section": [24, 20, 20], "rope_type": "default"},
        "rope_theta": 5000000,
        "vocab_size": 151936,
    },
    "vision_config": {"out_hidden_size": 4096},
}
MODELS["qwen-image-2.1"] = Model(
    "QwenImage21Pipeline",
    MODELS["qwen-image"].scheduler,
    {
        "text_encoder": QWEN3_VL,
        "transformer": {"_class_name": "QwenImage21Transformer2DModel"},
        "vae": {"_class_name": "AutoencoderKLQwenImage21"},
    },
    {"processor": ["transformers", "Qwen3VLProcessor"]},
    {
        "processor": QWEN_PROCESSOR
        | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16}
        | {"max_pixels": None, "min_pixels": None}
        | {"size": {"longest_edge": 16777216, "shortest_edge": 65536}}
    },
)

Z_IMAGE: Config = {"_class_name": "ZImageTransformer2DModel", "axes_lens": [1536, 512, 512]}
MODELS["z-image-turbo"] = Model(
    "ZImagePipeline",
    EULER,
    {"text_encoder": QWEN3_4B, "transformer": Z_IMAGE, "vae": FLUX_DEV.components["vae"]},
    {"text_encoder": ["transformers", "Qwen3Model"]},
)
MODELS["z-image"] = replace(MODELS["z-image-turbo"], scheduler=EULER | {"shift": 6.0})

CLIP_H: Config = {
    "architectures": ["CLIPVisionModelWithProjection"],
    "model_type": "clip_vision_model",
    "hidden_act": "gelu",
    "hidden_size": 1280,
    "image_size": 224,
    "intermediate_size": 5120,
    "num_attention_heads": 16,
    "num_hidden_layers": 32,
    "patch_size": 14,
    "projection_dim": 1024,
}
MODELS["wan2.1-i2v-14b"] = Model(
    "WanImageToVideoPipeline",
    UNIPC | {"flow_shift": 5.0},
    WAN_PARTS | {"image_encoder": CLIP_H},
    {"image_processor": ["transformers", "CLIPImageProcessor"]},
    {
        "image_processor": CLIP_STATISTICS
        | {"image_processor_type": "CLIPImageProcessor", "do_center_crop": False}
        | {"size": {"height": 224, "width": 224}}
    },
).changed({"transformer": {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}})
