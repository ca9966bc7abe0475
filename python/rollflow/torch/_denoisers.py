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


def flux(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    image = position_ids(x, 0, range(x.shape[2] // 2), range(x.shape[3] // 2))
    ids = {"img_ids": image, "txt_ids": image.new_zeros(conditions["embeds"].shape[1], 3)}
    guidance = conditions.get("embedded_guidance")
    kwargs = {"pooled_projections": conditions["pooled"], "guidance": guidance}
    return unpatchify(call(model, patchify(x, 2), t / 1000, conditions, **ids, **kwargs), x, 2)


def klein(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    references = sorted(name for name in conditions if name.startswith("image_latent"))
    grids = [x, *(conditions[name] for name in references)]
    tokens = torch.cat([patchify(grid, 1) for grid in grids], 1)
    image = [
        position_ids(x, 10 * index, *map(range, grid.shape[2:]), 0)
        for index, grid in enumerate(grids)
    ]
    text = position_ids(x, 0, 0, 0, range(conditions["embeds"].shape[1]))
    predicted = call(model, tokens, t / 1000, conditions, img_ids=torch.cat(image), txt_ids=text)
    return unpatchify(predicted[:, : len(image[0])], x, 1)


def qwen_image(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    shapes = [[(1, x.shape[2] // 2, x.shape[3] // 2)]] * len(x)
    kwargs = {"encoder_hidden_states_mask": conditions["mask"].bool(), "img_shapes": shapes}
    return unpatchify(call(model, patchify(x, 2), t / 1000, conditions, **kwargs), x, 2)


def wan(model: Any, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
    image = conditions.get("image_latent")
    if image is not None and image.shape[1] != x.shape[1]:
        x = torch.cat([x, image], 1)
    elif image is not None:
        # The 5B model's image is the first frame, whose tokens have no noise.
        x = torch.cat([image, x[:, :, 1:]], 2)
        frames = t[:, None] * (torch.arange(x.shape[2], device=x.device) > 0)
        t = frames.repeat_interleave(x.shape[3] * x.shape[4] // 4, 1)
    return call(model, x, t, conditions)


FAMILIES: dict[str, Predict] = {
    "SD3Transformer2DModel": sd3,
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": klein,
    "QwenImageTransformer2DModel": qwen_image,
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
        weight = self.inner.proj_out.weight
        self.device = weight.device
        self.dtype = weight.dtype
        self.keeps_timesteps = keeps_timesteps
        # Of the last forward pass.
        self.precision: torch.dtype = weight.dtype

    def predict(self, x: Tensor, t: Tensor, conditions: Conditions, **kwargs: Any) -> Tensor:
        moved = {name: tensor.to(self.device, self.dtype) for name, tensor in conditions.items()}
        x = x.to(self.device, self.dtype)
        t = t.to(self.device).expand(len(x))
        with contextlib.ExitStack() as stack:
            if self.keeps_timesteps:
                guidance = conditions.get("embedded_guidance")
                exact = [t] if guidance is None else [t, 1000 * guidance.to(t)]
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
