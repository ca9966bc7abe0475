"""The trajectory format, and the checks that a file must pass.

The binary has the same checks, and `tests/records/trajectory_cases.json` tests both. Only the
binary knows all of a request's fields, so those that nothing here reads are not checked.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from rollflow import _steps
from rollflow._message import Array
from rollflow.errors import InvalidRequest

FORMAT = 1
PAD_TOKEN = -1
MAX_TOKEN = 1 << 24
SCHEDULE_TENSORS = {"positions", "sigmas", "timesteps", "sde_steps", "step_std", "velocity_steps"}
IMAGE_TENSOR = re.compile(r"image(_[2-6])?|mask")
ATTENTION_MASK = re.compile(r"(conditions|negative)\.\w*mask")
PER_PROMPT_TENSOR = re.compile(rf"(conditions|negative)\..*|{IMAGE_TENSOR.pattern}")
# The request's lists that are cut along with its samples.
PER_PROMPT_FIELDS: dict[str, Any] = {
    "prompts": list[str],
    "negative_prompts": list[str],
    "input_ids": list[list[int]],
    "messages": list[list[Any]],
}
PER_SAMPLE_FIELDS: dict[str, Any] = {
    "seeds": list[int],
    "initial_seeds": list[int],
    "step_seeds": list[list[int]],
}
SCALAR_FIELDS: dict[str, Any] = {"id": str, "seed": int, "samples_per_prompt": int, "steps": int}
SCALAR_FIELDS |= {"start_step": int, "stop_step": int, "priority": int}
INFO_TYPES: dict[str, Any] = {
    "model": str,
    "revision": str | None,
    "engine": dict,
    "weight_version": str,
    "adapters": list[dict[str, Any]],
    "text_encoders": list[str],
    "given": list[str],
    "denoiser_evaluations": int,
    "warnings": list[str],
    "timings": dict[str, int | float],
}
# By name, a tensor's dtype and shape.
Layouts = dict[str, tuple[str, tuple[int, ...]]]


class TrajectoryData(NamedTuple):
    info: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def request(self) -> dict[str, Any]:
        request: dict[str, Any] = self.info["request"]
        return request

    @property
    def num_samples(self) -> int:
        return len(self.request.get("seeds", ()))

    @property
    def group_size(self) -> int:
        return int(self.request.get("samples_per_prompt", 1))

    @property
    def num_prompts(self) -> int:
        return self.num_samples // self.group_size

    def required(self, name: str) -> Array:
        if name not in self.arrays:
            raise InvalidRequest(f"the trajectory has no tensor {name}")
        return self.arrays[name]


def validated(info: dict[str, Any], arrays: dict[str, Array]) -> TrajectoryData:
    """A field of the request that is null counts as left out."""
    if not isinstance(info.get("request"), dict):
        raise InvalidRequest("a tensor message, but not a trajectory: it has no `request`")
    if info.get("format") != FORMAT:
        raise InvalidRequest(f"trajectory format {info.get('format')} is unknown; this is {FORMAT}")
    check_types(info, INFO_TYPES)
    request = {name: value for name, value in info["request"].items() if value is not None}
    data = TrajectoryData(info | {"request": request}, arrays)
    field_types = SCALAR_FIELDS | PER_PROMPT_FIELDS | PER_SAMPLE_FIELDS
    check_types(request, {name: field_types[name] for name in request if name in field_types})
    if not data.num_samples or data.group_size < 1 or data.num_samples % data.group_size:
        raise InvalidRequest(f"{data.num_samples} seeds do not make groups of {data.group_size}")
    check_lengths(request, dict.fromkeys(PER_PROMPT_FIELDS, data.num_prompts))
    check_lengths(request, dict.fromkeys(PER_SAMPLE_FIELDS, data.num_samples))
    check_equal(data, "prompt_index", "I64", np.arange(data.num_samples) // data.group_size)
    try:
        expected = check_llm(data) if "completions" in info else check_diffusion(data)
    except (AttributeError, TypeError, OverflowError) as error:
        raise InvalidRequest(f"the trajectory's request is malformed: {error!r}") from None
    for name in sorted(data.arrays.keys() - expected - {"prompt_index"}):
        raise InvalidRequest(f"tensor {name} does not belong in this trajectory")
    return data


def has_type(value: Any, expected: Any) -> bool:
    if get_origin(expected) not in (list, dict):
        return expected is Any or isinstance(value, expected)
    if not isinstance(value, get_origin(expected)):
        return False
    item_type = get_args(expected)[-1]
    items = value.values() if isinstance(value, dict) else value
    return all(has_type(item, item_type) for item in items)


def check_types(fields: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    for name, expected in types.items():
        if not has_type(fields.get(name), expected):
            shown = expected.__name__ if type(expected) is type else expected
            raise InvalidRequest(f"`{name}` must be of type {shown}")


def check_lengths(fields: Mapping[str, Any], lengths: Mapping[str, int]) -> None:
    for name, length in lengths.items():
        if name in fields and len(fields[name]) != length:
            raise InvalidRequest(f"there are {len(fields[name])} {name} where {length} are needed")


def check_present(fields: Mapping[str, Any], *names: str, prefix: str = "") -> None:
    for name in names:
        if fields.get(name) is None:
            raise InvalidRequest(f"the trajectory's request has no `{prefix}{name}`")


def check_equal(data: TrajectoryData, name: str, dtype: str, expected: Any) -> None:
    array = data.required(name)
    if array.dtype != dtype or not np.array_equal(array.bits, expected):
        raise InvalidRequest(f"tensor {name} disagrees with the request")


def check_layouts(data: TrajectoryData, layouts: Layouts) -> None:
    for name, (dtype, shape) in layouts.items():
        array = data.required(name)
        if (array.dtype, array.bits.shape) != (dtype, shape):
            raise InvalidRequest(
                f"tensor {name} is {array.dtype} {list(array.bits.shape)}, "
                f"but the request makes it {dtype} {list(shape)}"
            )
        if dtype not in ("I64", "U8"):
            check_finite(name, array)


def check_finite(name: str, array: Array) -> None:
    if array.dtype in ("I64", "U8"):
        raise InvalidRequest(f"tensor {name} is {array.dtype}; it must be f32, bf16 or f16")
    if not np.isfinite(array.numpy()).all():
        raise InvalidRequest(f"tensor {name} holds NaN or infinity")


def check_binary(name: str, array: Array) -> None:
    if not np.isin(array.numpy(), (0, 1)).all():
        raise InvalidRequest(f"tensor {name} must hold only 0 and 1")


def check_diffusion(data: TrajectoryData) -> set[str]:
    """Returns the names of the tensors that belong in the trajectory."""
    request = data.request
    # A replay must never fall back on a default for what the rollout chose.
    check_present(request, "width", "height", "cfg_scale", "max_sequence_length")
    check_present(request, "steps", "sigmas", "timesteps")
    steps = request["steps"]
    check_lengths(request, {"timesteps": steps, "sigmas": steps + 1})
    check_types(request, dict.fromkeys(("sigmas", "timesteps"), list[int | float]))
    ran = _steps.step_range(request)
    if not 0 <= ran.start < ran.stop <= steps:
        raise InvalidRequest(f"the request's start_step and stop_step are not within {steps} steps")
    sde_shape = check_sde_steps(data) if "sde" in request else (0,)
    positions = _steps.kept_positions(request)
    check_equal(data, "positions", "I64", positions)
    for name in ("sigmas", "timesteps"):
        check_equal(data, name, "F32", np.array(request[name], "f4"))

    rows = data.num_samples
    latent_shape = data.required("latents").bits.shape[2:]
    latent_dtype = request.get("latent_dtype", "f32").upper()
    outputs = request.get("outputs", ["pixels"])
    is_guided = max(request["cfg_scale"], request.get("cfg_scale_2", 1)) > 1
    layouts: Layouts = {"latents": (latent_dtype, (rows, len(positions), *latent_shape))}
    if "sde" in request:
        layouts["log_probs"] = ("F32", (rows, sde_shape[-1]))
        layouts["step_std"] = ("F32", sde_shape)
    if "teacache" in request:
        layouts["skipped"] = ("U8", (rows, 1 + is_guided, steps))
    if "means" in outputs:
        layouts["means"] = ("F32", (rows, sde_shape[-1], *latent_shape))
    if "velocities" in outputs:
        velocity_steps = _steps.velocity_steps(request)
        check_equal(data, "velocity_steps", "I64", velocity_steps)
        layouts["velocity_steps"] = ("I64", (len(velocity_steps),))
        layouts["velocities"] = ("F32", (rows, len(velocity_steps), *latent_shape))
    if "pixels" in outputs:
        channels = 4 if data.required("pixels").bits.shape[-1:] == (4,) else 3
        shape = (rows, request.get("frames", 0), request["height"], request["width"], channels)
        layouts["pixels"] = (request.get("pixel_dtype", "u8").upper(), shape)
    if "latent_mask" in data.arrays:
        layouts["latent_mask"] = ("U8", (data.num_prompts, *latent_shape[1:]))
        check_binary("latent_mask", data.arrays["latent_mask"])
    check_layouts(data, layouts)

    inputs = set(filter(PER_PROMPT_TENSOR.fullmatch, data.arrays))
    sides = {name.partition(".")[0] for name in inputs if ".image_latent" not in name}
    needed_sides = {"conditions", "negative"} if is_guided else {"conditions"}
    if "conditions" in outputs and not needed_sides <= sides:
        raise InvalidRequest("the request asked for conditions, but some are missing")
    for name in sorted(inputs.union(filter(PER_PROMPT_TENSOR.fullmatch, data.info["given"]))):
        check_input(name, data.required(name), data.num_prompts)
    schedule = {"positions", "sigmas", "timesteps"} | ({"sde_steps"} if "sde" in request else set())
    return layouts.keys() | inputs | schedule


def check_sde_steps(data: TrajectoryData) -> tuple[int, ...]:
    """Returns the shape of `sde_steps`."""
    request = data.request
    steps = request["steps"]
    check_present(request["sde"], "rule", "noise_level", "constants", "steps", prefix="sde.")
    for window in _steps.windows(request):
        if window != sorted(set(window) & set(range(steps))):
            raise InvalidRequest(
                f"the request's stochastic steps {window} are not rising indices below {steps}"
            )
    ran = _steps.sde_steps(request)
    if len(set(map(len, ran))) > 1:
        raise InvalidRequest("the request's prompts differ in their numbers of stochastic steps")
    if windows := _steps.per_prompt_windows(request):
        check_lengths({"lists in sde.steps": windows}, {"lists in sde.steps": data.num_prompts})
    check_equal(data, "sde_steps", "I64", ran if windows else ran[0])
    return data.arrays["sde_steps"].bits.shape


def check_input(name: str, array: Array, num_prompts: int) -> None:
    """Checks a condition or an input image. Only masks and images may hold integers."""
    if array.bits.shape[:1] != (num_prompts,):
        shape = list(array.bits.shape)
        raise InvalidRequest(f"tensor {name} is {shape}, but there are {num_prompts} prompts")
    if ATTENTION_MASK.fullmatch(name):
        check_binary(name, array)
    elif not IMAGE_TENSOR.fullmatch(name):
        check_finite(name, array)
    elif array.dtype != "U8":
        check_finite(name, array)
        if ((array.numpy() < 0) | (array.numpy() > 1)).any():
            raise InvalidRequest(f"tensor {name} must be u8, or lie between 0 and 1")


def check_llm(data: TrajectoryData) -> set[str]:
    """Returns the names of the tensors that belong in the trajectory."""
    check_present(data.request, "input_ids", "max_new_tokens", "temperature")
    check_types(data.info, {"completions": list[dict[str, Any]]})
    check_lengths(data.info, {"completions": data.num_samples})
    shape = (data.num_samples, data.request["max_new_tokens"])
    layouts: Layouts = {"tokens": ("I64", shape), "log_probs": ("F32", shape)}
    layouts["lengths"] = ("I64", shape[:1])
    check_layouts(data, layouts)
    tokens = data.arrays["tokens"].bits
    is_padding = np.logical_or.accumulate(tokens == PAD_TOKEN, axis=1)
    if not np.array_equal(data.arrays["lengths"].bits, (~is_padding).sum(1)):
        raise InvalidRequest(f"tensor lengths must count each row's tokens before a {PAD_TOKEN}")
    # Compared by bits, since a log-probability that has been masked may be -0.
    if data.arrays["log_probs"].bits[is_padding].view("u1").any():
        raise InvalidRequest("tensor log_probs must be +0 past a row's length")
    if np.where(is_padding, tokens != PAD_TOKEN, (tokens < 0) | (tokens > MAX_TOKEN)).any():
        raise InvalidRequest(f"tensor tokens must hold token ids, and then only {PAD_TOKEN}")
    return set(layouts)
