"""Twins that are wide enough for every block type, and running the binary on their files."""

import inspect
import itertools
import subprocess

import gguf
import torch
from conftest import BINARY
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file

from tools.records import pipelines, recipe, twins
from tools.serving import header, message
from tools.weight_files import ggufs, layouts

WIDTH = 256
NAMES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K F16 BF16"
TYPES = [gguf.GGMLQuantizationType[name] for name in NAMES.split()]
REQUEST = {"prompts": ["two blue cats"], "width": 32, "height": 48, "steps": 2, "seed": 1}
REQUEST |= {"max_sequence_length": 16}

HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}
T5 = {"d_model": 96, "d_ff": 256}
CHANGES = {
    "sd3": {
        "transformer": HEADS
        | {"caption_projection_dim": WIDTH, "num_layers": 3, "pooled_projection_dim": 56},
        "text_encoder": {"projection_dim": 24},
    },
    "flux": {
        "transformer": HEADS | {"axes_dims_rope": [16, 56, 56], "joint_attention_dim": 96},
        "text_encoder_2": T5,
    },
    "flux.2": {"transformer": HEADS | {"axes_dims_rope": [32] * 4}},
    "qwen-image-2.1": {"transformer": HEADS | {"axes_dims_rope": [16, 56, 56]}},
    "z-image": {
        "transformer": {"dim": 768, "n_heads": 6, "n_kv_heads": 6, "axes_dims": [32, 48, 48]}
        | {"n_layers": 1, "n_refiner_layers": 1}
    },
    "klein": {"transformer": HEADS | {"axes_dims_rope": [32] * 4}},
    "qwen": {"transformer": HEADS | {"axes_dims_rope": [16, 56, 56]}, "vae": {"num_res_blocks": 2}},
    "wan": {"transformer": HEADS | {"ffn_dim": 512, "text_dim": 96}, "text_encoder": T5},
}


def wide_twin(name, models):
    if not (folder := models / f"{name}-wide").exists():
        twins.lay_out(name, folder, CHANGES[layouts.family_of(name)])
        recipe.write_weights(folder)
    return folder


def every_type():
    """Matrices take the types in turn, where their rows allow."""
    turns = itertools.cycle(TYPES)

    def choose(name, x):
        candidates = itertools.islice(turns, len(TYPES) if x.ndim > 1 else 0)
        chosen = (ggufs.only(kind)(name, x) for kind in candidates)
        return next((kind for kind in chosen if kind.name != "F32"), gguf.GGMLQuantizationType.F32)

    return choose


def to_diffusers(name, tensors):
    """diffusers' own converter, but for the width that FLUX.1's has written in."""
    function = {
        "sd3": "convert_sd3_transformer_checkpoint_to_diffusers",
        "flux": "convert_flux_transformer_checkpoint_to_diffusers",
        "klein": "convert_flux2_transformer_checkpoint_to_diffusers",
        "flux.2": "convert_flux2_transformer_checkpoint_to_diffusers",
        "z-image": "convert_z_image_transformer_checkpoint_to_diffusers",
        "qwen-image-2.1": "convert_qwen_image21_transformer_checkpoint_to_diffusers",
        "wan": "convert_wan_transformer_to_diffusers",
    }.get(layouts.family_of(name))
    if function is None:
        return tensors
    scope = dict(vars(converters))
    exec(inspect.getsource(scope[function]).replace("3072", str(WIDTH)), scope)
    return scope[function](dict(tensors))


def prefixed(prefix, tensors):
    return {prefix + name: x.contiguous() for name, x in tensors.items()}


def run(*words, **options):
    command = [str(word) for word in (BINARY, *words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def succeeds(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stderr
    return done


def refusal(*words):
    done = run(*words)
    assert done.returncode == 2, done.stderr
    return done.stderr


class Case:
    """A wide twin, its pipeline in diffusers, and a folder for files."""

    def __init__(self, name, models, scratch):
        self.name, self.scratch, self.folder = name, scratch, wide_twin(name, models)
        self.pipe = pipelines.load(self.folder)
        self.request = REQUEST | ({"frames": 5} if name.startswith("wan") else {})
        self.images = {}
        # The others need no image.
        if name in ("flux.1-fill", "wan2.1-i2v-14b", *twins.EDITORS):
            self.images = twins.input_fields(name, 1, 32, 64)
            self.request |= {"height": 64, "max_sequence_length": 512 if "wan" in name else 16}
        if name in twins.EDITORS:
            self.request["reference_resolution"] = self.images.pop("reference_resolution")
            del self.request["max_sequence_length"]
        self.trajectory = scratch / "made.safetensors"

    def weights(self, component):
        return {name: x.clone() for name, x in getattr(self.pipe, component).state_dict().items()}

    def original(self, expert="transformer"):
        return layouts.denoiser(self.name, self.weights(expert))

    def take(self, original, expert="transformer"):
        getattr(self.pipe, expert).load_state_dict(to_diffusers(self.name, original))

    def roll_out(self, *flags, model=None, env=None, **fields):
        fields = (
            self.request | {"rng": "torch", "pixel_dtype": "f32", "outputs": ["pixels"]} | fields
        )
        (request := self.scratch / "request.safetensors").write_bytes(
            message(self.images, **fields)
        )
        model = ("--model", model or self.folder)
        succeeds("rollout", request, *model, "-o", self.trajectory, *flags, env=env)
        return load_file(self.trajectory)

    def header(self):
        return header(self.trajectory.read_bytes())

    def assert_agrees(self, *flags, **options):
        with torch.no_grad():
            expected = pipelines.pixels(self.pipe, self.request, **self.images)
        gap = (self.roll_out(*flags, **options)["pixels"] - expected).abs().max()
        print(f"largest difference {gap:.1e}")
        # An image that is nearly all clipped would agree whatever the weights were.
        assert gap <= 2e-4 and ((expected > 0) & (expected < 1)).float().mean() > 0.5
