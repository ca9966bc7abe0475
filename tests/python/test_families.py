"""Every family's adapters, against PEFT and against diffusers' checkpoint converters."""

import inspect
import json

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load, load_file, save_file
from test_adapters import KEYS, inject, put

from tools.records import pipelines, twins
from tools.serving import message, post

HIDDEN_SIZE = 48


class ServerAndReference:
    """A served twin, its diffusers pipeline, and its last recorded request."""

    def __init__(self, served, twin):
        self.served, self.pipe = served, pipelines.load(twin)
        requests = json.loads((twins.RECORDS / f"{twin.name}.json").read_text())
        case = [case for case, request in requests.items() if "sde" not in request][-1]
        recorded = load_file(twins.RECORDS / f"{twin.name}.safetensors")
        self.inputs = {k.split(".")[1]: x for k, x in recorded.items() if k.startswith(f"{case}.")}
        self.request, self.base = requests[case], self.inputs.pop("pixels")
        self.experts = [name for name in self.pipe.components if name.startswith("transformer")]
        self.experts = [name for name in self.experts if getattr(self.pipe, name)]

    def assert_agrees(self):
        body = message(self.inputs, **self.request)
        reply = self.served.http.post("/v1/rollouts", content=body).raise_for_status()
        got = load(reply.content)["pixels"]
        gap = (got - pipelines.pixels(self.pipe, self.request, **self.inputs)).abs().max()
        print(f"largest difference {gap:.1e}")
        assert gap <= 2e-4 and (got - self.base).abs().max() > 1e-2

    def set_lora(self, path, tensors, **fields):
        save_file(tensors, path)
        post(self.served, "/v1/set_lora", lora_nickname=path.stem, lora_path=str(path), **fields)


@pytest.fixture
def pair(start, twin):
    torch.manual_seed(0)
    return ServerAndReference(start(f"--model {twin} --enable-lora"), twin)


def linear_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]


@pytest.mark.parametrize("twin", twins.NAMES, indirect=True)
def test_an_adapter_on_every_linear_layer_agrees_with_peft(pair):
    tensors = {}
    for expert in pair.experts:
        targets = linear_layers(getattr(pair.pipe, expert))
        expert_tensors, config = inject(
            pair.pipe, expert, r=4, lora_alpha=3, target_modules=targets
        )
        tensors |= expert_tensors
    put(pair.served, "policy", tensors, config).raise_for_status()
    pair.assert_agrees()


@pytest.mark.parametrize("twin", ["qwen-image"], indirect=True)
@pytest.mark.parametrize("prefix", ["", "transformer.", "diffusion_model.", "lora_unet_"])
def test_qwen_images_names_bind_under_any_prefix(pair, tmp_path, prefix):
    targets = linear_layers(pair.pipe.transformer)
    tensors, _ = inject(pair.pipe, "transformer", r=4, lora_alpha=2, target_modules=targets)
    file = {}
    for key, x in tensors.items():
        name, half = key.removeprefix("transformer.").split(".lora_")
        name = prefix + (name.replace(".", "_") if prefix == "lora_unet_" else name)
        file[f"{name}.lora_{'down' if half[0] == 'A' else 'up'}.weight"] = x
        file[f"{name}.alpha"] = torch.tensor(2.0)
    pair.set_lora(tmp_path / "style.safetensors", file)
    pair.assert_agrees()


def flux_layers(is_klein):
    """Outputs and inputs, as multiples of the hidden size where negative."""
    channels, up, down = (128, -6, -3) if is_klein else (64, -4, -4)
    layers = {"img_in": (-1, channels), "txt_in": (-1, 72), "final_layer.linear": (channels, -1)}
    layers["final_layer.adaLN_modulation.1"] = (-2, -1)
    embedders = {"time_in": 256} | ({} if is_klein else {"guidance_in": 256, "vector_in": 24})
    for name, inputs in embedders.items():
        layers |= {f"{name}.in_layer": (-1, inputs), f"{name}.out_layer": (-1, -1)}
    joint = {"attn.qkv": (-3, -1), "attn.proj": (-1, -1), "mlp.0": (up, -1), "mlp.2": (-1, down)}
    single = {"linear1": (up - 3, -1), "linear2": (-1, down - 1)}
    if is_klein:
        layers |= {f"double_stream_modulation_{stream}.lin": (-6, -1) for stream in ("img", "txt")}
        layers["single_stream_modulation.lin"] = (-3, -1)
    else:
        joint["mod.lin"], single["modulation.lin"] = (-6, -1), (-3, -1)
    for block in range(2):
        layers |= {f"single_blocks.{block}.{k}": v for k, v in single.items()}
        for stream in ("img", "txt"):
            layers |= {f"double_blocks.{block}.{stream}_{k}": v for k, v in joint.items()}
    return layers


def wan_layers():
    layers = {"time_embedding.0": (-1, 256), "text_embedding.0": (-1, 72), "head.head": (64, -1)}
    layers |= {"time_embedding.2": (-1, -1), "text_embedding.2": (-1, -1)}
    layers["time_projection.1"] = (-6, -1)
    leaves = {f"{kind}_attn.{letter}": (-1, -1) for kind in ("self", "cross") for letter in "qkvo"}
    leaves |= {"ffn.0": (56, -1), "ffn.2": (-1, 56)}
    return layers | {f"blocks.{block}.{k}": v for block in range(2) for k, v in leaves.items()}


def random_adapter(layers, key_of):
    """Returns an adapter, and what it adds to each parameter of the original model."""
    tensors, dense = {}, {}
    for name, shape in layers.items():
        outputs, inputs = (-HIDDEN_SIZE * n if n < 0 else n for n in shape)
        down, up = torch.randn(2, inputs) / inputs**0.5, 0.1 * torch.randn(outputs, 2)
        parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
        tensors |= {f"{key_of(name)}.{part}": x for part, x in parts.items()}
        dense[f"{name}.weight"] = 1.5 * up @ down
    return tensors, dense


def add(model, updates):
    state = model.state_dict()
    for name, update in updates.items():
        if update.any():
            state[name] += update.view(state[name].shape)


def convert_flux(dense):
    """diffusers' converter has the published width written in, and wants every parameter."""
    source = inspect.getsource(converters.convert_flux_transformer_checkpoint_to_diffusers)
    scope = dict(vars(converters))
    exec(source.replace("3072", str(HIDDEN_SIZE)), scope)

    class Whole(dict):
        def pop(self, key):
            return super().pop(
                key, torch.zeros(len(dense.get(key.replace(".bias", ".weight"), "1")))
            )

    return scope["convert_flux_transformer_checkpoint_to_diffusers"](Whole(dense))


@pytest.mark.parametrize("twin", ["flux.1-dev", "klein-4b"], indirect=True)
@pytest.mark.parametrize("key_style", KEYS)
def test_fluxs_original_names_agree_with_diffusers_conversion(pair, twin, tmp_path, key_style):
    is_klein = twin.name.startswith("klein")
    tensors, dense = random_adapter(flux_layers(is_klein), KEYS[key_style])
    convert = (
        converters.convert_flux2_transformer_checkpoint_to_diffusers if is_klein else convert_flux
    )
    add(pair.pipe.transformer, convert(dense))
    pair.set_lora(tmp_path / "style.safetensors", tensors)
    pair.assert_agrees()


@pytest.mark.parametrize("twin", ["wan2.2-t2v-a14b"], indirect=True)
@pytest.mark.parametrize("key_style", KEYS)
def test_wans_original_names_and_dense_deltas_reach_each_expert(pair, tmp_path, key_style):
    key_of, paths = KEYS[key_style], []
    for expert in pair.experts:
        tensors, dense = random_adapter(wan_layers(), key_of)
        whole = [
            (name.removesuffix(".weight"), "bias", "diff_b", len(x)) for name, x in dense.items()
        ]
        norms = ("norm3", "self_attn.norm_q", "cross_attn.norm_k")
        whole += [(f"blocks.1.{norm}", "weight", "diff", HIDDEN_SIZE) for norm in norms]
        whole += [("blocks.0", "modulation", "diff_m", (1, 6, HIDDEN_SIZE))]
        whole += [("head", "modulation", "diff_m", (1, 2, HIDDEN_SIZE))]
        whole += [("patch_embedding", "weight", "diff", (HIDDEN_SIZE, 16, 1, 2, 2))]
        for name, parameter, ending, shape in whole:
            tensors[f"{key_of(name)}.{ending}"] = dense[f"{name}.{parameter}"] = 0.05 * torch.randn(
                shape
            )
        add(getattr(pair.pipe, expert), converters.convert_wan_transformer_to_diffusers(dense))
        paths.append(str(tmp_path / f"{expert}.safetensors"))
        save_file(tensors, paths[-1])
    fields = {"lora_nickname": pair.experts, "lora_path": paths, "target": pair.experts}
    post(pair.served, "/v1/set_lora", **fields)
    pair.assert_agrees()
