"""How each of diffusers' denoisers is called on a trajectory's latents and conditions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from rollflow.errors import InvalidRequest

# One guidance branch's conditions, with a row for each sample.
Side = dict[str, Tensor]
Predict = Callable[..., Tensor]


def to_tokens(x: Tensor, patch: int) -> Tensor:
    """Trajectories hold latents as grids, and FLUX and Qwen-Image read rows of patches."""
    return pixel_unshuffle(x, patch).flatten(2).transpose(1, 2)


def to_grid(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // patch, -1)), patch)


def positions(like: Tensor, *axes: int | range) -> Tensor:
    """Every combination. A number is an axis that stays there."""
    values = ([axis] if isinstance(axis, int) else axis for axis in axes)
    return torch.cartesian_prod(*(torch.tensor(own, device=like.device) for own in values))


def call(model: Any, x: Tensor, t: Tensor, side: Side, **more: Any) -> Tensor:
    embeds = side["embeds"]
    predicted: Tensor = model(
        hidden_states=x, timestep=t, encoder_hidden_states=embeds, return_dict=False, **more
    )[0]
    return predicted


def sd3(model: Any, x: Tensor, t: Tensor, side: Side, **more: Any) -> Tensor:
    return call(model, x, t, side, pooled_projections=side["pooled"], **more)


def flux(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    image = positions(x, 0, range(x.shape[2] // 2), range(x.shape[3] // 2))
    ids = {"img_ids": image, "txt_ids": image.new_zeros(side["embeds"].shape[1], 3)}
    more = {"pooled_projections": side["pooled"], "guidance": side.get("embedded_guidance")}
    return to_grid(call(model, to_tokens(x, 2), t / 1000, side, **ids, **more), x, 2)


def klein(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    grids = [x, *(side[name] for name in sorted(side) if name.startswith("image_latent"))]
    tokens = torch.cat([to_tokens(grid, 1) for grid in grids], 1)
    image = [positions(x, 10 * at, *map(range, grid.shape[2:]), 0) for at, grid in enumerate(grids)]
    text = positions(x, 0, 0, 0, range(side["embeds"].shape[1]))
    predicted = call(model, tokens, t / 1000, side, img_ids=torch.cat(image), txt_ids=text)
    return to_grid(predicted[:, : len(image[0])], x, 1)


def qwen_image(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    shapes = [[(1, x.shape[2] // 2, x.shape[3] // 2)]] * len(x)
    more = {"encoder_hidden_states_mask": side["mask"].bool(), "img_shapes": shapes}
    return to_grid(call(model, to_tokens(x, 2), t / 1000, side, **more), x, 2)


def wan(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    picture = side.get("image_latent")
    if picture is not None and picture.shape[1] != x.shape[1]:
        x = torch.cat([x, picture], 1)
    elif picture is not None:
        # The 5B model's picture is the first frame, whose tokens have no noise.
        x = torch.cat([picture, x[:, :, 1:]], 2)
        frames = t[:, None] * (torch.arange(x.shape[2], device=x.device) > 0)
        t = frames.repeat_interleave(x.shape[3] * x.shape[4] // 4, 1)
    return call(model, x, t, side)


FAMILIES: dict[str, Predict] = {
    "SD3Transformer2DModel": sd3,
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": klein,
    "QwenImageTransformer2DModel": qwen_image,
    "WanTransformer3DModel": wan,
}


class Denoiser:
    """One of those models, under whatever PEFT, FSDP, DDP or the trainer has wrapped it in."""

    def __init__(self, model: Any) -> None:
        classes = ((own, kind.__name__) for own in model.modules() for kind in type(own).__mro__)
        found = next(((own, name) for own, name in classes if name in FAMILIES), None)
        if not found:
            raise InvalidRequest(f"{type(model).__name__} holds none of {', '.join(FAMILIES)}")
        self.model, self.inner, self.family = model, found[0], FAMILIES[found[1]]
        # The last layer: WAN keeps its first parameters in f32 whatever the others are.
        weight = self.inner.proj_out.weight
        self.device, self.dtype = weight.device, weight.dtype

    def predict(self, x: Tensor, t: Tensor, side: Side, **more: Any) -> Tensor:
        side = {name: own.to(self.device, self.dtype) for name, own in side.items()}
        x, t = x.to(self.device, self.dtype), t.to(self.device).expand(len(x))
        velocity = self.family(self.model, x, t, side, **more)
        return velocity.to(torch.promote_types(velocity.dtype, torch.float32))

    def guided(
        self, x: Tensor, t: Tensor, sides: list[Side], scale: float, skip: Any = None
    ) -> Tensor:
        """`sides` holds the prompts' conditions, then the negative prompts'."""
        conditional = self.predict(x, t, sides[0])
        if scale <= 1:
            return conditional
        unconditional = self.predict(x, t, sides[1])
        v = unconditional + scale * (conditional - unconditional)
        if skip:
            without = self.predict(x, t, sides[0], skip_layers=skip["layers"])
            v = v + skip["scale"] * (conditional - without)
        if self.family is not qwen_image:
            return v
        wanted, found = (to_tokens(own, 2).norm(dim=2, keepdim=True) for own in (conditional, v))
        return to_grid(to_tokens(v, 2) * (wanted / found), x, 2)
