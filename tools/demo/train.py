"""Trains the demo model: python -m tools.demo.train --work DIR --out assets/demo

Takes about an hour and a half on one core. Progress is kept in DIR, and a second run resumes it.
"""

import argparse
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from diffusers.models.embeddings import get_2d_sincos_pos_embed
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModelWithProjection, CLIPTokenizer

from tools.demo.scenes import WORDS, Scene, render
from tools.vocabulary import EOS, write_clip_tokenizer

CLIP_TOKENS = 16
CLIP_HIDDEN_SIZE = 32
ABSENT_T5_ROWS = 256
HIDDEN_SIZE = 128
GRID = 32
BATCH = 32
POOL = 48_000
DISTORT_FROM_STEP = 7_000
PAIRS = 8


def as_matrix(weight: Tensor) -> Tensor:
    """Views a matrix or a channels-last filter as the two axes that Muon takes."""
    return weight.movedim(1, -1).view(len(weight), -1)


class Optimizer:
    """Muon for hidden matrices and AdamW for the rest, with warm-up and a linear finish."""

    def __init__(self, named: Iterable[tuple[str, Tensor]], hidden: str, rate: float) -> None:
        self.rate = rate
        self.parameters: list[Tensor] = []
        self.matrices: list[tuple[Tensor, Tensor]] = []
        rest = []
        for name, parameter in named:
            self.parameters.append(parameter)
            if parameter.ndim > 1 and hidden in name:
                self.matrices.append((parameter, as_matrix(parameter.data)))
            else:
                rest.append(parameter)
        views = [view for _, view in self.matrices]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=0.0),
            torch.optim.Muon(views, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        ]

    def step(self, loss: Tensor, step: int, steps: int) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for parameter, view in self.matrices:
            if parameter.grad is not None:
                view.grad, parameter.grad = as_matrix(parameter.grad), None
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.rate * min((step + 1) / 100, 1, 1.5 * (1 - step / steps))
            part.step()
            part.zero_grad()


def train_vae(steps: int, rng: random.Random) -> Any:
    vae: Any = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 24, 32),
        latent_channels=4,
        norm_num_groups=1,
        sample_size=64,
        scaling_factor=1.5,
        shift_factor=0.0,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).to(memory_format=torch.channels_last)
    optimizer = Optimizer(vae.named_parameters(), hidden="block", rate=4e-3)
    for step in range(steps):
        images = render([Scene.draw(rng) for _ in range(6)], rng, any_colour=0.4)
        with torch.autocast("cpu", torch.bfloat16):
            latents = vae.encode(images).latent_dist.mean.float()
            # The noise makes the decoder forgive the denoiser's small errors.
            decoded = vae.decode(latents + 0.04 * torch.randn_like(latents)).sample.float()
        error = F.mse_loss(decoded, images)
        # Tied to the shrunken image, the latents keep its colour.
        anchor = F.mse_loss(latents[:, :3], F.avg_pool2d(images, 4))
        spare = latents[:, 3].square().mean()
        loss = error + 0.2 * F.l1_loss(decoded, images) + 0.5 * anchor + 0.02 * spare
        optimizer.step(loss, step, steps)
        if step % 200 == 0:
            print(f"vae {step}: {10 * torch.log10(4 / error.detach()):.1f} dB", flush=True)
    return vae


@torch.no_grad()
def encode_pool(vae: Any, scenes: list[Scene], rng: random.Random) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        batches = (render(scenes[index : index + 16], rng) for index in range(0, len(scenes), 16))
        latents = torch.cat([vae.encode(batch).latent_dist.mean.float() for batch in batches])
    return latents.contiguous() * float(vae.config.scaling_factor)


def sharpen_decoder(vae: Any, steps: int, rng: random.Random) -> None:
    """Trains the decoder on alone, which brings out corners and leaves the latents as they are."""
    vae.to(memory_format=torch.channels_last)
    optimizer = Optimizer(vae.decoder.named_parameters(), hidden="block", rate=3e-3)
    for step in range(steps):
        images = render([Scene.draw(rng) for _ in range(6)], rng, any_colour=0.2)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                latents = vae.encode(images).latent_dist.mean.float()
            decoded = vae.decode(latents + 0.03 * torch.randn_like(latents)).sample.float()
        error = F.mse_loss(decoded, images)
        optimizer.step(error + 0.05 * F.l1_loss(decoded, images), step, steps)
        if step % 200 == 0:
            print(f"decoder {step}: {10 * torch.log10(4 / error.detach()):.1f} dB", flush=True)


class CollapsedAttention:
    """Joint attention whose last text row stands for all of the absent T5's zero rows.

    Those rows stay identical through every block, so weighting one by their number gives
    exactly what diffusers computes with all of them.
    """

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states

        def heads(of_image: nn.Module, of_text: nn.Module) -> Tensor:
            joint = torch.cat([of_image(image), of_text(text)], 1)
            return joint.view(*joint.shape[:2], attn.heads, -1).transpose(1, 2)

        query = heads(attn.to_q, attn.add_q_proj)
        key, value = heads(attn.to_k, attn.add_k_proj), heads(attn.to_v, attn.add_v_proj)
        bias = F.pad(torch.tensor([ABSENT_T5_ROWS]).log(), (key.shape[2] - 1, 0))
        weights = (query @ key.mT * query.shape[-1] ** -0.5 + bias).softmax(-1)
        mixed = (weights @ value).transpose(1, 2).flatten(2)
        image, text = mixed.split([image.shape[1], text.shape[1]], 1)
        return attn.to_out[0](image), text if attn.context_pre_only else attn.to_add_out(text)


class TextToImage(nn.Module):
    """Both text encoders and the denoiser, trained together."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        clip: dict[str, Any] = {
            "vocab_size": vocabulary,
            "hidden_size": CLIP_HIDDEN_SIZE,
            "intermediate_size": 2 * CLIP_HIDDEN_SIZE,
            "projection_dim": CLIP_HIDDEN_SIZE,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_position_embeddings": CLIP_TOKENS,
            "bos_token_id": vocabulary - 2,
            "eos_token_id": vocabulary - 1,
            "attn_implementation": "eager",
        }
        encoders: list[Any] = [
            CLIPTextModelWithProjection(CLIPTextConfig(hidden_act=act, **clip))
            for act in ("quick_gelu", "gelu")
        ]
        self.encoders = nn.ModuleList(encoders)
        for encoder in encoders:
            nn.init.normal_(encoder.get_input_embeddings().weight, std=0.5)
        self.denoiser: Any = SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=4,
            attention_head_dim=32,
            num_attention_heads=HIDDEN_SIZE // 32,
            joint_attention_dim=2 * CLIP_HIDDEN_SIZE,
            caption_projection_dim=HIDDEN_SIZE,
            pooled_projection_dim=2 * CLIP_HIDDEN_SIZE,
            pos_embed_max_size=GRID,
        )
        pos_embed = get_2d_sincos_pos_embed(HIDDEN_SIZE, GRID, base_size=GRID, output_type="pt")
        self.denoiser.pos_embed.pos_embed = nn.Parameter(pos_embed.float()[None])
        self.denoiser.set_attn_processor(CollapsedAttention())
        for name, parameter in self.denoiser.named_parameters():
            if name.startswith("proj_out") or ("norm" in name and ".linear." in name):
                nn.init.zeros_(parameter)

    def encode(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [encoder(ids, output_hidden_states=True) for encoder in self.encoders]
        text = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        return F.pad(text, (0, 0, 0, 1)), torch.cat([output[0] for output in outputs], -1)


def distort(latents: Tensor, sigma: Tensor) -> Tensor:
    """Bends outlines and overdraws edges, except where there is little noise.

    Guided sampling leaves dents that no training image has. A model that is shown them, and
    asked for the regular shape, learns to mend its own.
    """

    def sometimes(chance: float) -> Tensor:
        return (sigma / 0.4).clamp(max=1) * (1 - torch.rand_like(sigma) / chance).clamp(min=0)

    field = F.interpolate(torch.randn(len(latents), 2, 7, 7), latents.shape[2:], mode="bicubic")
    field = 0.14 * sometimes(0.77) * field
    identity = F.affine_grid(torch.eye(2, 3).expand(len(latents), 2, 3), [*latents.shape], False)
    bent = F.grid_sample(latents, identity + field.movedim(1, -1), "bicubic", "border", False)
    return bent + 1.5 * sometimes(0.5) * detail(bent, 3)


def detail(latents: Tensor, side: int) -> Tensor:
    return latents - F.avg_pool2d(latents, side, 1, side // 2, count_include_pad=False)


def disagreement(prompted: Tensor, unprompted: Tensor, sigma: Tensor) -> Tensor:
    """How far the two guidance branches differ about outlines.

    SD3's default guidance multiplies that difference by seven, into caricatures. The price of
    holding it down is that an unguided image follows its prompt less closely.
    """
    settled = ((0.97 - sigma) / 0.1).clamp(0, 1)
    return (settled * detail(prompted - unprompted, 5).square()).mean()


def train_denoiser(
    model: TextToImage, tokenizer: Any, scenes: list[Scene], pool: Tensor, steps: int, state: Path
) -> TextToImage:
    """Returns the running average of the weights."""
    optimizer = Optimizer(model.named_parameters(), hidden="transformer_blocks", rate=2e-3)
    average: Any = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    )
    parts = [model, average, *optimizer.parts]
    first = 0
    if state.exists():
        first, saved = torch.load(state)
        for part, values in zip(parts, saved, strict=True):
            part.load_state_dict(values)
    denoise = torch.compile(model.denoiser)
    rng, recent = random.Random(first), 0.0
    for step in range(first, steps):
        rows = [rng.randrange(len(scenes)) for _ in range(BATCH)]
        captions, clean = [scenes[row].caption(rng) for row in rows], pool[rows]
        # Shape and place are settled at high noise, so most of the training goes there.
        sigma = torch.sigmoid(0.7 + 1.4 * torch.randn(BATCH, 1, 1, 1))
        is_late = step >= DISTORT_FROM_STEP
        noisy = torch.lerp(
            distort(clean, sigma) if is_late else clean, torch.randn_like(clean), sigma
        )
        if is_late:
            captions[-PAIRS:] = [""] * PAIRS
            for tensor in (clean, sigma, noisy):
                tensor[-PAIRS:] = tensor[:PAIRS]

        ids = tokenizer(captions, padding="max_length", truncation=True, return_tensors="pt")
        text, pooled = model.encode(ids.input_ids)
        with torch.autocast("cpu", torch.bfloat16):
            velocity = denoise(noisy, text, pooled, 1000 * sigma.flatten()).sample.float()
        loss = F.mse_loss(velocity, (noisy - clean) / sigma)
        if is_late:
            loss = loss + disagreement(velocity[:PAIRS], velocity[-PAIRS:], sigma[:PAIRS])
        optimizer.step(loss, step, steps)
        recent += loss.item() / 200
        if step % 4 == 3:
            average.update_parameters(model)
        if step % 200 == 199:
            print(f"denoiser {step + 1}: {recent:.4f}", flush=True)
            recent = 0.0
            torch.save((step + 1, [part.state_dict() for part in parts]), state)
    averaged: TextToImage = average.module
    return averaged


def save(model: TextToImage, vae: Any, out: Path) -> None:
    components: dict[str, Any] = {
        "text_encoder": model.encoders[0],
        "text_encoder_2": model.encoders[1],
        "transformer": model.denoiser,
        "vae": vae.to(memory_format=torch.contiguous_format),
    }
    for name, component in components.items():
        component.half().save_pretrained(out / name)
        path = out / name / "config.json"
        config = json.loads(path.read_text())
        config.pop("_name_or_path", None)
        path.write_text(json.dumps(config, indent=2) + "\n")
    scheduler: Any = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.save_pretrained(out / "scheduler")
    index = {
        "_class_name": "StableDiffusion3Pipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModelWithProjection"],
        "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        "text_encoder_3": [None, None],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "tokenizer_3": [None, None],
        "transformer": ["diffusers", "SD3Transformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (out / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=26_000)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    rng = random.Random(0)
    scenes = [Scene.draw(rng) for _ in range(POOL)]

    if not (args.work / "pool.pt").exists():
        trained = train_vae(args.vae_steps, rng)
        sharpen_decoder(trained, args.vae_steps, rng)
        trained.to(memory_format=torch.contiguous_format).save_pretrained(args.work / "vae")
        trained.to(memory_format=torch.channels_last)
        torch.save(encode_pool(trained, scenes, rng), args.work / "pool.pt")
    vae = AutoencoderKL.from_pretrained(args.work / "vae")
    pool = torch.load(args.work / "pool.pt")

    for name in ("tokenizer", "tokenizer_2"):
        vocabulary = write_clip_tokenizer(args.out / name, WORDS, CLIP_TOKENS, pad=EOS)
    tokenizer = CLIPTokenizer.from_pretrained(args.out / "tokenizer")
    state = args.work / "model.pt"
    model = train_denoiser(TextToImage(vocabulary), tokenizer, scenes, pool, args.steps, state)
    save(model, vae, args.out)


if __name__ == "__main__":
    main()
