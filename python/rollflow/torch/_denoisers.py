"""How each of diffusers' denoisers is called on a trajectory's latents and conditions."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from rollflow.errors import InvalidRequest
from rollflow.torch._precision import exact_timesteps, precision_of

# One guidance branch's conditions, with a row for each sample.
Conditions = dict[str, Tensor]
Predict = Callable[..., Tensor]
WAN_TEXT_TOKENS = 512


def patchify(x: Tensor, patch: int) -> Tensor:
    """Trajectories hold latents as grids, and FLUX and Qwen-Image read rows of patches."""
    return pixel_unshuffle(x, patch).flatten(2).transpose(1, 2)


def unpatchify(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // patch, -1)), patch)


def position_ids(like: Tensor, *axes: int | range) -> Tensor:
    """RoPE's ids for a grid. An axis that is a number has only that position."""
    values = ([axis] if isinstance(axis, int) else axis for axis in axes)
    return torch.cartesian_prod(*(torch.tensor(axis, device=like.device) for axis in values))


def call(model: Any, x: Tensor, t: Tensor, conditions: Conditions, **kwargs: Any) -> Tensor:
    embeds = conditions["embeds"]
    predicted: Tensor = model(
        hidden_states=x, timestep=t, encoder_hidden_states=embeds, return_dict=False, **kwargs
    )[0]
    return predicted


def sd3(model: Any, x: Tensor, t: Tensor, conditions: Conditions, **kwargs: Any) -> Tensor:
    return call(model, x, t, conditions, pooled_projections=conditions["pooled"], **kwargs)


def references(conditions: Conditions) -> list[Tensor]:
    return [conditions[name] for name in sorted(conditions) if name.startswith("image_latent")]


def flux(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    grids = [x, *references(conditions)]
    # Fill's image has the mask's channels too, and Kontext's has tokens of its own.
    if grids[-1].shape[1] != x.shape[1]:
        grids = [torch.cat(grids, 1)]
    tokens = torch.cat([patchify(grid, 2) for grid in grids], 1)
    image = [
        position_ids(x, index, range(grid.shape[2] // 2), range(grid.shape[3] // 2))
        for index, grid in enumerate(grids)
    ]
    text = image[0].new_zeros(conditions["embeds"].shape[1], 3)
    kwargs = {
        "img_ids": torch.cat(image),
        "txt_ids": text,
        "pooled_projections": conditions["pooled"],
    }
    guidance = conditions.get("embedded_guidance")
    predicted = call(model, tokens, t / 1000, conditions, guidance=guidance, **kwargs)
    return unpatchify(predicted[:, : len(image[0])], x, 2)


def flux2(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    grids = [x, *references(conditions)]
    tokens = torch.cat([patchify(grid, 1) for grid in grids], 1)
    image = [
        position_ids(x, 10 * index, *map(range, grid.shape[2:]), 0)
        for index, grid in enumerate(grids)
    ]
    text = position_ids(x, 0, 0, 0, range(conditions["embeds"].shape[1]))
    kwargs = {"img_ids": torch.cat(image), "txt_ids": text}
    guidance = conditions.get("embedded_guidance")
    predicted = call(model, tokens, t / 1000, conditions, guidance=guidance, **kwargs)
    return unpatchify(predicted[:, : len(image[0])], x, 1)


def qwen_image(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    grids = [x, *references(conditions)]
    tokens = [patchify(grid, 2) for grid in grids]
    shapes = [[(1, grid.shape[2] // 2, grid.shape[3] // 2) for grid in grids]] * len(x)
    kwargs = {"encoder_hidden_states_mask": conditions["mask"].bool(), "img_shapes": shapes}
    predicted = call(model, torch.cat(tokens, 1), t / 1000, conditions, **kwargs)
    return unpatchify(predicted[:, : tokens[0].shape[1]], x, 2)


def qwen_image21(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    """Takes one sample: in diffusers, a prompt's padding would move the image's positions."""
    grids = [*references(conditions), x]
    tokens = [patchify(grid, 1) for grid in grids]
    count = tokens[-1].shape[1]
    is_token = conditions["mask"][0].bool()
    # One of the prompt's rows stands for four of an image's tokens.
    marks = torch.cat([conditions["image_mask"][0, is_token].bool(), is_token.new_ones(count // 4)])
    kwargs = {"img_shapes": [[(1, *grid.shape[2:]) for grid in grids]], "img_mask": marks[None]}
    unpadded = {"embeds": conditions["embeds"][:, is_token]}
    predicted = call(model, torch.cat(tokens, 1), t / 1000, unpadded, **kwargs)
    return unpatchify(predicted[:, -count:], x, 1)


def z_image(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    """Its time, and so its velocity, runs from the noise to the image."""
    pairs = zip(conditions["embeds"], conditions["mask"].bool(), strict=True)
    prompts = [embeds[is_token] for embeds, is_token in pairs]
    predicted = model(list(x[:, :, None]), (1000 - t) / 1000, prompts, return_dict=False)[0]
    return -torch.stack(predicted)[:, :, 0]


def wan(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    image = conditions.get("image_latent")
    if image is not None and image.shape[1] != x.shape[1]:
        x = torch.cat([x, image], 1)
    elif image is not None:
        # The 5B model's image is the first frame, whose tokens have no noise.
        x = torch.cat([image, x[:, :, 1:]], 2)
        frames = t[:, None] * (torch.arange(x.shape[2], device=x.device) > 0)
        t = frames.repeat_interleave(x.shape[3] * x.shape[4] // 4, 1)
    if "image_embeds" not in conditions:
        return call(model, x, t, conditions)
    if (length := conditions["embeds"].shape[1]) != WAN_TEXT_TOKENS:
        raise InvalidRequest(
            f"diffusers takes all but the last {WAN_TEXT_TOKENS} tokens for the image's, so it "
            f"cannot score a max_sequence_length of {length}"
        )
    return call(model, x, t, conditions, encoder_hidden_states_image=conditions["image_embeds"])


FAMILIES: dict[str, Predict] = {
    "SD3Transformer2DModel": sd3,
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": flux2,
    "QwenImageTransformer2DModel": qwen_image,
    "QwenImage21Transformer2DModel": qwen_image21,
    "ZImageTransformer2DModel": z_image,
    "WanTransformer3DModel": wan,
}


class Denoiser:
    """A model of `FAMILIES`, under whatever PEFT, FSDP, DDP or the trainer has wrapped it in."""

    def __init__(self, model: Any, keeps_timesteps: bool = False) -> None:
        modules = model.modules()
        classes = ((child, cls.__name__) for child in modules for cls in type(child).__mro__)
        found = next(((child, name) for child, name in classes if name in FAMILIES), None)
        if not found:
            raise InvalidRequest(f"{type(model).__name__} holds none of {', '.join(FAMILIES)}")
        self.model = model
        self.inner, class_name = found
        self.family = FAMILIES[class_name]
        # The last layer: WAN keeps its first parameters in f32 whatever the others are.
        is_z_image = self.family is z_image
        weight = (
            self.inner.all_final_layer["2-1"].linear if is_z_image else self.inner.proj_out
        ).weight
        self.device = weight.device
        self.dtype = weight.dtype
        self.keeps_timesteps = keeps_timesteps
        # Of the last forward pass.
        self.precision: torch.dtype = weight.dtype

    def predict(self, x: Tensor, t: Tensor, conditions: Conditions, **kwargs: Any) -> Tensor:
        t = t.to(self.device).expand(len(x))
        if self.family is qwen_image21 and len(x) > 1:
            rows = ([row] for row in range(len(x)))
            samples = ((x[row], t[row], {k: v[row] for k, v in conditions.items()}) for row in rows)
            return torch.cat([self.predict(*sample) for sample in samples])
        moved = {name: tensor.to(self.device, self.dtype) for name, tensor in conditions.items()}
        x = x.to(self.device, self.dtype)
        with contextlib.ExitStack() as stack:
            if self.keeps_timesteps:
                guidance = conditions.get("embedded_guidance")
                exact = [t] if guidance is None else [t, 1000 * guidance.to(t)]
                # Qwen-Image-Edit-2511 appends a batch of zeros for its references.
                if getattr(self.inner, "zero_cond_t", False):
                    exact = [t.repeat(2)]
                stack.enter_context(exact_timesteps(self.inner, exact))
            velocity = self.family(self.model, x, t, moved, **kwargs)
        self.precision = precision_of(velocity, self.dtype)
        return velocity.to(torch.promote_types(velocity.dtype, torch.float32))

    def guided(
        self, x: Tensor, t: Tensor, branches: list[Conditions], scale: float, skip: Any = None
    ) -> Tensor:
        """`branches` holds the prompts' conditions, then the negative prompts'."""
        conditional = self.predict(x, t, branches[0])
        if scale <= 1:
            return conditional
        unconditional = self.predict(x, t, branches[1])
        v = unconditional + scale * (conditional - unconditional)
        if skip:
            without = self.predict(x, t, branches[0], skip_layers=skip["layers"])
            v = v + skip["scale"] * (conditional - without)
        if self.family is not qwen_image:
            return v
        conditional_norm = patchify(conditional, 2).norm(dim=2, keepdim=True)
        tokens = patchify(v, 2)
        return unpatchify(tokens * (conditional_norm / tokens.norm(dim=2, keepdim=True)), x, 2)
