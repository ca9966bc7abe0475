"""Trajectories and replays."""

import copy
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, SupportsIndex

import numpy as np

from rollflow import _edits, _files, _gather, _message
from rollflow._format import PER_PROMPT_TENSOR, TrajectoryData, validated
from rollflow.errors import InvalidRequest

Framework = Literal["numpy", "torch"]


def check_framework(tensors: str) -> None:
    if tensors not in ("numpy", "torch"):
        raise InvalidRequest(f'tensors is "numpy" or "torch", not {tensors!r}')


def check_trajectory(given: object) -> None:
    if not isinstance(given, Trajectory):
        name = type(given).__name__
        raise InvalidRequest(f"a {name} is not a Trajectory; Trajectory.load reads a file")


def as_builtin(value: Any) -> Any:
    """An array or a tensor as Python's numbers and lists. All else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def tensor_property(name: str) -> Any:
    def get(self: "Result") -> Any:
        return self._view(name) if name in self._data.arrays else None

    def assign(self: "Result", value: Any) -> None:
        _edits.assign(self._data, name, value)

    return property(get, assign, doc=f"The tensor `{name}`, or None.")


class Result:
    def __init__(self, data: TrajectoryData, tensors: Framework) -> None:
        self._data = data
        self._framework = tensors

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"a {type(self).__name__} has no `{name}`, and would not save it")
        super().__setattr__(name, value)

    def _views(self, prefix: str) -> dict[str, Any]:
        names = (name for name in self._data.arrays if name.startswith(prefix))
        views = {name.removeprefix(prefix): self._view(name) for name in names}
        return _edits.TensorDict(views, self._data, prefix)

    def _view(self, name: str) -> Any:
        array = self._data.arrays[name]
        return array.torch() if self._framework == "torch" else array.numpy()

    @property
    def info(self) -> dict[str, Any]:
        """The JSON that is stored beside the tensors."""
        return self._data.info

    @property
    def tensors(self) -> dict[str, Any]:
        return self._views("")

    @property
    def weight_version(self) -> str:
        return str(self.info["weight_version"])

    log_probs = tensor_property("log_probs")
    means = tensor_property("means")
    velocities = tensor_property("velocities")
    velocity_steps = tensor_property("velocity_steps")

    def __repr__(self) -> str:
        shapes = (f"{name}={list(array.bits.shape)}" for name, array in self._data.arrays.items())
        return f"{type(self).__name__}(weight_version={self.weight_version!r}, {', '.join(shapes)})"


@dataclass(frozen=True)
class Drift:
    """Absolute differences from a rollout's log-probabilities. `per_step` has the means."""

    mean: float
    max: float
    per_step: list[float]


class Replay(Result):
    """A trajectory's log-probabilities under the engine's current weights."""

    @property
    def drift(self) -> Drift:
        drift = self.info["drift"]
        return Drift(drift["mean"], drift["max"], drift["per_step"])


class Trajectory(Result):
    """The samples of a rollout, siblings adjacent, with all that is needed to score them again."""

    latents = tensor_property("latents")
    positions = tensor_property("positions")
    sigmas = tensor_property("sigmas")
    timesteps = tensor_property("timesteps")
    sde_steps = tensor_property("sde_steps")
    step_std = tensor_property("step_std")
    prompt_index = tensor_property("prompt_index")
    latent_mask = tensor_property("latent_mask")
    skipped = tensor_property("skipped")
    pixels = tensor_property("pixels")
    tokens = tensor_property("tokens")
    lengths = tensor_property("lengths")

    def __init__(
        self, data: TrajectoryData, tensors: Framework, settings: dict[str, Any] | None = None
    ) -> None:
        super().__init__(data, tensors)
        # As they were before any write, for `save` to compare with.
        self._settings = settings or copy.deepcopy(_gather.settings(data))

    @staticmethod
    def load(path: str | os.PathLike[str], tensors: Framework = "numpy") -> "Trajectory":
        check_framework(tensors)
        try:
            data = validated(*_message.read(bytearray(Path(path).read_bytes())))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}: {error}") from None
        return Trajectory(data, tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole or not at all, and only if it could be read again."""
        validated(*self._data)
        _edits.check_settings_unchanged(self._data, self._settings)
        _files.write(path, _message.write(*self._data))

    @staticmethod
    def concat(parts: Iterable["Trajectory"]) -> "Trajectory":
        """The parts must have the same tensors, settings, schedule, model and weights."""
        parts = list(parts)
        joined = _gather.concat([part._data for part in parts])
        return Trajectory(joined, parts[0]._framework, parts[0]._settings)

    def __len__(self) -> int:
        return self._data.num_samples

    def __getitem__(self, rows: SupportsIndex | slice | Iterable[Any]) -> "Trajectory":
        """A row, a slice, a list of rows in any order, or a mask. No row may be named twice."""
        if isinstance(rows, tuple):
            raise IndexError("a trajectory has one axis; for several rows, give a list")
        index = as_builtin(rows)
        if isinstance(index, Iterable):
            index = [as_builtin(row) for row in index]
        elif not isinstance(index, slice):
            index = [operator.index(index)]
        selected = _gather.select(self._data, np.arange(len(self))[index].tolist())
        return Trajectory(selected, self._framework, self._settings)

    def numpy(self) -> "Trajectory":
        """The same memory as NumPy arrays. bf16 is shown as a read-only f32 copy."""
        return Trajectory(self._data, "numpy", self._settings)

    def torch(self) -> "Trajectory":
        """The same memory as PyTorch tensors."""
        return Trajectory(self._data, "torch", self._settings)

    @property
    def conditions(self) -> dict[str, Any]:
        """Each has a row for each prompt, which `prompt_index` picks for each sample."""
        return self._views("conditions.")

    @property
    def negative(self) -> dict[str, Any]:
        return self._views("negative.")

    @property
    def request(self) -> dict[str, Any]:
        """Keywords for `rollout` that make it again, once any supplied noise is added to them."""
        names = filter(PER_PROMPT_TENSOR.fullmatch, self._data.arrays)
        given = {name: self._view(name) for name in names if "." not in name}
        sides = {"conditions": self.conditions, "negative": self.negative}
        given |= {side: dict(tensors) for side, tensors in sides.items() if tensors}
        return copy.deepcopy(self._data.request) | given

    @property
    def texts(self) -> list[str]:
        """What a language model wrote, for each sample."""
        if "completions" not in self.info:
            raise InvalidRequest("only a language model's trajectory has texts")
        return [completion["text"] for completion in self.info["completions"]]

    def images(self, frame: int = 0) -> list[Any]:
        """A Pillow image for each sample."""
        if "pixels" not in self._data.arrays:
            raise InvalidRequest('the trajectory has no pixels: its outputs lacked "pixels"')
        try:
            from PIL import Image
        except ImportError:
            raise ImportError("images() needs Pillow; the arrays are in .pixels") from None
        pixels = self._data.arrays["pixels"].numpy()[:, frame]
        if pixels.dtype != np.uint8:
            pixels = np.rint(255 * pixels).astype(np.uint8)
        return [Image.fromarray(image) for image in pixels]
