"""Rollouts, replays and the lifecycle. The client keeps no state: the server is always asked."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rollflow import _alignment, _message
from rollflow._alignment import Stored
from rollflow._message import Array
from rollflow._results import Framework, Replay, Trajectory, check_trajectory
from rollflow._transport import Call, Calls, call_json
from rollflow.errors import InvalidRequest

Channel = Literal["shared_memory", "cuda_ipc", "http"]
Lora = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]
TENSOR_FIELDS = ("initial_latents", "step_noise", "image", *(f"image_{n}" for n in range(2, 7)))


@dataclass(frozen=True)
class Session:
    tensors: Framework
    is_llm: bool
    channel: Channel


def stacked(name: str, value: Any) -> Array:
    try:
        if isinstance(value, list | tuple) and value and _message.is_torch(value[0]):
            import torch

            value = torch.stack(list(value))
        elif isinstance(value, list | tuple):
            value = [own.convert("RGB") if hasattr(own, "convert") else own for own in value]
        return Array.of(value)
    except (ValueError, RuntimeError) as error:
        raise InvalidRequest(f"{name}: {error}", param=name) from None


def adapters_in(lora: Lora) -> list[Mapping[str, Any]]:
    """As a request lists them. An empty name or list is the base model."""
    if isinstance(lora, str):
        return [{"name": lora}] if lora else []
    given = [lora] if isinstance(lora, Mapping) else lora
    if not isinstance(given, Sequence) or not all(isinstance(x, str | Mapping) for x in given):
        raise InvalidRequest(
            f"lora is a name, a {{name, scale}} or a list of those, not {lora!r}", param="lora"
        )
    return [{"name": one} if isinstance(one, str) else one for one in given]


def request_of(
    prompts: str | Sequence[str] | None, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Array]]:
    fields = {**keywords, "prompts": [prompts] if isinstance(prompts, str) else prompts}
    if fields.get("lora") is not None:
        fields["lora"] = adapters_in(fields["lora"])
    given = {name: fields.pop(name, None) for name in TENSOR_FIELDS}
    for side in ("conditions", "negative"):
        tensors = fields.pop(side, None)
        if not isinstance(tensors, Mapping | None):
            raise InvalidRequest(f"{side} is a dictionary of tensors, such as embeds", param=side)
        given |= {f"{side}.{name}": value for name, value in (tensors or {}).items()}
    arrays = {name: stacked(name, value) for name, value in given.items() if value is not None}
    return fields, arrays


def send_request(fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> Calls[Stored]:
    reply = yield Call("POST", "/v1/rollouts", _message.write(fields, arrays))
    stored = Stored(*_message.read(reply))
    _alignment.check(stored)
    return stored


def rollout(
    session: Session, /, prompts: str | Sequence[str] | None = None, **fields: Any
) -> Calls[Trajectory]:
    """Samples a group for each prompt. The keywords are a request's fields and tensors.

    `conditions` and `negative` are dictionaries of tensors. An `image` may be a list of Pillow's.
    """
    stored = yield from send_request(*request_of(prompts, fields))
    for warning in stored.info["warnings"]:
        warnings.warn(warning, stacklevel=4)
    return Trajectory(stored, session.tensors)


def lora_query(adapters: list[Mapping[str, Any]]) -> str:
    """The route takes one name, nothing for the base model, or the list's JSON."""
    match adapters:
        case []:
            return ""
        case [{"name": str(name), **rest}] if not rest and name and not name.startswith("["):
            return name
    return _message.to_json({"lora": adapters}).decode().removeprefix('{"lora":')[:-1]


def replay(
    session: Session, trajectory: Trajectory, *, lora: Lora | None = None, means: bool = False
) -> Calls[Replay]:
    """Scores it under the current weights, and the adapters that it was made with.

    `lora` chooses others, as in `rollout`: "" and [] are the base model.
    """
    check_trajectory(trajectory)
    query = {"outputs": "means"} if means else {}
    if lora is not None:
        query["lora"] = lora_query(adapters_in(lora))
    info, arrays = trajectory._stored
    if "pixels" in arrays:
        # They are most of the bytes, and play no part.
        outputs = [name for name in info["request"]["outputs"] if name != "pixels"]
        info = info | {"request": info["request"] | {"outputs": outputs}}
        arrays = {name: array for name, array in arrays.items() if name != "pixels"}
    reply = yield Call("POST", "/v1/replays", _message.write(info, arrays), query)
    stored = Stored(*_message.read(reply))
    for warning in stored.info.get("warnings", ()):
        warnings.warn(warning, stacklevel=4)
    return Replay(stored, session.tensors)


def sleep(_: Session, tags: Sequence[str] | None = None, *, level: int = 1) -> Calls[None]:
    """Gives memory back once accepted requests finish. No tags means all of them."""
    yield from call_json(
        "POST", "/release_memory_occupation", {"tags": listed(tags), "level": level}
    )


def wake(_: Session, tags: Sequence[str] | None = None) -> Calls[None]:
    yield from call_json("POST", "/resume_memory_occupation", {"tags": listed(tags)})


def listed(tags: Sequence[str] | None) -> Sequence[str] | None:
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
