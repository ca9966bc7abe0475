"""Rollouts, replays, encoding, decoding and the lifecycle. The server holds all the state."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollflow import _message
from rollflow._format import TrajectoryData
from rollflow._message import Array
from rollflow._pillow import is_pillow, stack_images
from rollflow._results import Framework, Replay, Result, Trajectory, check_trajectory
from rollflow._transport import Call, Calls, call_json
from rollflow._watchers import WatchedEngine
from rollflow.errors import InvalidRequest

Channel = Literal["shared_memory", "cuda_ipc", "http"]
Lora = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]
TENSOR_FIELDS: tuple[str, ...] = ("latents", "initial_latents", "step_noise", "image", "mask")
TENSOR_FIELDS += tuple(f"image_{n}" for n in range(2, 7))
# These are most of a trajectory's bytes.
UNREAD_BY_REPLAY = frozenset({"pixels", "means", "velocities", "velocity_steps"})


@dataclass(frozen=True)
class Session:
    """What a client's operations need to know, which never changes."""

    tensors: Framework
    is_llm: bool
    # Whether the model's images are RGBA.
    has_alpha: bool
    channel: Channel
    watched: WatchedEngine = field(default_factory=WatchedEngine)


def is_tensor(name: str, value: Any) -> bool:
    """No JSON field has three dimensions, so a tensor that is new to the engine is known too."""
    if name in TENSOR_FIELDS:
        return True
    if isinstance(value, list | tuple) and value:
        return getattr(value[0], "ndim", 0) >= 2 or is_pillow(value[0])
    return getattr(value, "ndim", 0) >= 3


def to_array(name: str, value: Any, has_alpha: bool) -> Array:
    """A list is stacked."""
    try:
        if isinstance(value, list | tuple) and value and _message.is_torch(value[0]):
            import torch

            value = torch.stack(list(value))
        elif isinstance(value, list | tuple) and any(map(is_pillow, value)):
            value = stack_images(value, name == "mask", has_alpha)
        return Array.of(value)
    except (ValueError, RuntimeError) as error:
        raise InvalidRequest(f"{name}: {error}", param=name) from None


def lora_list(lora: Lora) -> list[Mapping[str, Any]]:
    """The adapters as a request lists them. An empty name or list is the base model."""
    if isinstance(lora, str):
        return [{"name": lora}] if lora else []
    given = [lora] if isinstance(lora, Mapping) else lora
    if not isinstance(given, Sequence) or not all(isinstance(x, str | Mapping) for x in given):
        raise InvalidRequest(
            f"lora is a name, a {{name, scale}} or a list of those, not {lora!r}", param="lora"
        )
    return [{"name": entry} if isinstance(entry, str) else entry for entry in given]


def request_of(
    prompts: str | Sequence[str] | None, keywords: Mapping[str, Any], has_alpha: bool
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Sorts keywords into JSON fields and tensors. The engine is the one to check them."""
    if keywords.get("stream"):
        raise InvalidRequest("to stream, call the method `stream`", param="stream")
    fields = {**keywords, "prompts": [prompts] if isinstance(prompts, str) else prompts}
    if fields.get("lora") is not None:
        fields["lora"] = lora_list(fields["lora"])
    tensors: dict[str, Any] = {}
    for side in ("conditions", "negative"):
        conditions = fields.pop(side, None)
        if not isinstance(conditions, Mapping | None):
            raise InvalidRequest(f"{side} is a dictionary of tensors, such as embeds", param=side)
        tensors |= {f"{side}.{name}": value for name, value in (conditions or {}).items()}
    tensors |= {name: fields.pop(name) for name in list(fields) if is_tensor(name, fields[name])}
    # One Pillow image is for all prompts.
    count = len(fields["prompts"]) if isinstance(fields["prompts"], Sequence) else 1
    given = {k: [x] * count if is_pillow(x) else x for k, x in tensors.items() if x is not None}
    return fields, {name: to_array(name, value, has_alpha) for name, value in given.items()}


def send_request(
    fields: Mapping[str, Any],
    arrays: Mapping[str, Array],
    route: str = "/v1/rollouts",
    query: Mapping[str, str] | None = None,
) -> Calls[TrajectoryData]:
    reply = yield Call("POST", route, _message.write(fields, arrays), query or {})
    return TrajectoryData(*_message.read(reply))


def warned(data: TrajectoryData) -> TrajectoryData:
    for warning in data.info.get("warnings", ()):
        warnings.warn(warning, stacklevel=5)
    return data


def rollout(
    session: Session, /, prompts: str | Sequence[str] | None = None, **fields: Any
) -> Calls[Trajectory]:
    """Samples a group for each prompt. The keywords are a request's fields and tensors.

    `conditions` and `negative` are dictionaries of tensors. An `image` or a `mask` may be one of
    Pillow's, or a list with one for each prompt.
    """
    on_result = session.watched.rollout_begins()
    data = yield from send_request(*request_of(prompts, fields, session.has_alpha))
    on_result(data)
    return Trajectory(warned(data), session.tensors)


def encode(
    session: Session, /, prompts: str | Sequence[str], **fields: Any
) -> Calls[dict[str, Any]]:
    """The conditions of these prompts, for a rollout's `conditions` or `negative`."""
    data = yield from send_request(*request_of(prompts, fields, session.has_alpha), "/v1/encode")
    return dict(Result(warned(data), session.tensors)._views("conditions."))


def decode(session: Session, /, latents: Any, **fields: Any) -> Calls[Any]:
    """The pixels of a batch of latents, such as `group.latents[:, -1]`."""
    request = request_of(None, fields | {"latents": latents}, session.has_alpha)
    data = yield from send_request(*request, "/v1/decode")
    return Result(data, session.tensors).tensors["pixels"]


def lora_query(adapters: list[Mapping[str, Any]]) -> str:
    """The route takes one name, nothing for the base model, or the list's JSON."""
    match adapters:
        case []:
            return ""
        case [{"name": str(name), **rest}] if not rest and name and not name.startswith("["):
            return name
    return _message.to_json({"lora": adapters}).decode().removeprefix('{"lora":')[:-1]


def replay(
    session: Session,
    trajectory: Trajectory,
    *,
    lora: Lora | None = None,
    means: bool = False,
    outputs: Sequence[str] = (),
) -> Calls[Replay]:
    """Scores a trajectory under the current weights, and the adapters that it was made with.

    `lora` chooses others, as in `rollout`: "" and [] are the base model. `outputs` may have
    "velocities" and "means".
    """
    check_trajectory(trajectory)
    wanted = [outputs] if isinstance(outputs, str) else list(outputs)
    query = {"outputs": ",".join(wanted + ["means"] * means)}
    if lora is not None:
        query["lora"] = lora_query(lora_list(lora))
    info, arrays = trajectory._data
    if "completions" not in info:
        kept = [name for name in info["request"].get("outputs", ()) if name not in UNREAD_BY_REPLAY]
        info = info | {"request": info["request"] | {"outputs": kept}}
        arrays = {name: array for name, array in arrays.items() if name not in UNREAD_BY_REPLAY}
    data = yield from send_request(info, arrays, "/v1/replays", query)
    return Replay(warned(data), session.tensors)


def grammar_of(trajectory: Trajectory) -> dict[str, str]:
    """The field that constrained a language model's rollout, if any did."""
    request = trajectory.info["request"]
    return {name: request[name] for name in ("json_schema", "regex", "ebnf") if name in request}


def grammar_masks(session: Session, trajectory: Trajectory) -> Calls[list[Any]]:
    """The tokens that the rollout's grammar allowed: for each sample, a row of bytes for each of
    its tokens, in which token `t` is bit `t % 8` of byte `t // 8`."""
    check_trajectory(trajectory)
    grammar = grammar_of(trajectory)
    if not grammar:
        raise InvalidRequest("the trajectory has no json_schema, regex or ebnf")
    masks = []
    for tokens, length in zip(trajectory.tokens.tolist(), trajectory.lengths.tolist(), strict=True):
        body = _message.to_json(grammar | {"tokens": tokens[:length]})
        reply = yield Call("POST", "/v1/grammar_masks", [memoryview(body)])
        masks.append(
            Result(TrajectoryData(*_message.read(reply)), session.tensors).tensors["masks"]
        )
    return masks


def sleep(_: Session, tags: Sequence[str] | None = None, *, level: int = 1) -> Calls[None]:
    """Gives memory back once accepted requests finish. No tags means all of them."""
    fields = {"tags": tag_list(tags), "level": level}
    yield from call_json("POST", "/release_memory_occupation", fields)


def wake(_: Session, tags: Sequence[str] | None = None) -> Calls[None]:
    yield from call_json("POST", "/resume_memory_occupation", {"tags": tag_list(tags)})


def tag_list(tags: Sequence[str] | None) -> Sequence[str] | None:
    return [tags] if isinstance(tags, str) else tags


def is_sleeping(_: Session) -> Calls[bool]:
    return bool((yield from call_json("GET", "/is_sleeping"))["is_sleeping"])


def weight_version(_: Session) -> Calls[str]:
    return str((yield from call_json("GET", "/get_weight_version"))["weight_version"])


def get(_: Session, route: str) -> Calls[Any]:
    """Any other route's JSON, such as `/model_info`."""
    return (yield from call_json("GET", route))


def post(_: Session, route: str, /, **fields: Any) -> Calls[Any]:
    """Calls any other JSON route, such as `/generate` or `/abort_request`."""
    return (yield from call_json("POST", route, fields))
