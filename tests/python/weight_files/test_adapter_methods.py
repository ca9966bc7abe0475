"""LoKr, LoHa, DoRA and adapters in FP8, against PEFT and LyCORIS."""

import copy
import json
import os

import gguf
import peft
import pytest
import test_language as language
import torch
from files_support import WIDTH, Case, every_type, refusal, succeeds
from lycoris import create_lycoris
from safetensors.torch import load_file, save_file

from tools.serving import message, post
from tools.weight_files import ggufs, scaled

PEFT = {
    "dora": lambda **shared: peft.LoraConfig(lora_alpha=6, use_dora=True, **shared),
    "lokr": lambda **shared: peft.LoKrConfig(alpha=6, decompose_both=True, **shared),
    "loha": lambda **shared: peft.LoHaConfig(alpha=6, **shared),
}
LYCORIS = {
    "lokr": {"algo": "lokr", "factor": 4},
    "lokr, both as products": {"algo": "lokr", "decompose_both": True},
    "lokr, whole": {"algo": "lokr", "factor": 8, "full_matrix": True},
    "loha": {"algo": "loha"},
    "dora by row": {"algo": "lora", "weight_decompose": True, "wd_on_out": True},
    "dora by column": {"algo": "lora", "weight_decompose": True, "wd_on_out": False},
    "loha with dora": {"algo": "loha", "weight_decompose": True},
}

pytestmark = pytest.mark.usefixtures("seeded", "no_gradients")


@pytest.fixture
def case(request, models, tmp_path):
    return Case(getattr(request, "param", "flux.1-dev"), models, tmp_path)


def disturb(parameters):
    for name, parameter in parameters:
        if "dora_scale" in name or "magnitude" in name:
            parameter *= 1 + 0.2 * torch.randn_like(parameter)
        elif any(method in name for method in ("lora_", "lokr_", "hada_")):
            parameter.normal_(0, 0.05 if "lora_" in name else 0.22)


def with_peft(model, method, folder):
    targets = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    adapted = peft.get_peft_model(
        model, PEFT[method](r=4, target_modules=[t for t in targets if t != "lm_head"])
    )
    disturb(adapted.named_parameters())
    adapted.save_pretrained(folder)
    return adapted.eval()


def with_lycoris(model, kind, strength=1.0):
    network = create_lycoris(model, strength, linear_dim=3, linear_alpha=2, **LYCORIS[kind])
    network.apply_to()
    disturb(network.named_parameters())
    return network


def assert_agrees_and_matters(case, adapter, *flags):
    case.assert_agrees("--lora", adapter, *flags)
    adapted = load_file(case.trajectory)["pixels"].clone()
    assert (case.roll_out(*flags)["pixels"] - adapted).abs().max() > 1e-2
    return adapted


@pytest.mark.parametrize("method", PEFT)
def test_pefts_folders_agree_on_a_quantized_denoiser_and_on_two_ranks(case, method, tmp_path):
    case.take(
        ggufs.write(gguf.GGUFWriter(path := tmp_path / "a", "flux"), case.original(), every_type())
    )
    with_peft(case.pipe.transformer, method, folder := tmp_path / "adapter")
    adapted = assert_agrees_and_matters(case, folder, "--transformer-path", path)
    assert torch.equal(
        case.roll_out("--lora", folder, "--transformer-path", path, "--tp", 2)["pixels"], adapted
    )
    assert (
        method in str(json.loads(succeeds("inspect", folder, "--json").stdout)["methods"]).lower()
    )


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_files_agree_on_fused_layers_by_their_original_names(case, kind, tmp_path):
    original, tensors = case.original(), {}
    names = [
        "double_blocks.0.img_attn.qkv",
        "single_blocks.1.linear1",
        "final_layer.adaLN_modulation.1",
    ]
    for name in [*names, "double_blocks.1.txt_mlp.0"]:
        weight = original[f"{name}.weight"]
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, len(weight), bias=False))
        model[0].weight.copy_(weight)
        (module,) = with_lycoris(model, kind).loras
        weight.copy_(model(torch.eye(WIDTH)).T)
        tensors |= {f"diffusion_model.{name}.{key}": x for key, x in module.state_dict().items()}
    if "whole" in kind:
        # As ai-toolkit writes it.
        tensors |= {key: torch.tensor(1e10) for key in tensors if key.endswith("alpha")}
    save_file(case.original(), base := tmp_path / "base")
    save_file(tensors, path := tmp_path / "adapter.safetensors")
    case.take(original)
    assert_agrees_and_matters(case, path, "--transformer-path", base)


@pytest.mark.parametrize("case", ["wan2.2-t2v-a14b"], indirect=True)
@pytest.mark.parametrize("kind", ["lokr", "dora by row"])
def test_lycoris_on_diffusers_names_agrees_at_part_strength_on_the_second_expert(
    case, kind, tmp_path
):
    case.request["steps"] = 6
    save_file(
        with_lycoris(case.pipe.transformer_2, kind, 0.6).state_dict(),
        path := tmp_path / "a.safetensors",
    )
    assert_agrees_and_matters(case, f"{path}@transformer_2:0.6")


def test_an_adapter_in_fp8_agrees_with_diffusers_on_its_values(case, tmp_path):
    model = case.pipe.transformer
    model.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v", "proj_out"])
    )
    disturb(model.named_parameters())
    pairs = {
        f"transformer.{k.replace('.default', '')}": x
        for k, x in model.named_parameters()
        if "lora_" in k
    }
    file = scaled.mixed(pairs, ("e4m3", "e5m2", "older"))
    for key, parameter in pairs.items():
        parameter.copy_(file.dequantized[key])
    save_file(file.tensors, path := tmp_path / "a.safetensors")
    assert_agrees_and_matters(case, path)


@language.QWEN3
def test_a_text_batch_mixes_the_methods_and_a_dora_guards_its_base(start, twin, tmp_path):
    served, base = start(f"--model {twin} --enable-lora"), language.load(twin)
    alone = {None: language.generate(served)}
    for method in PEFT:
        model = with_peft(copy.deepcopy(base), method, tmp_path / method)
        post(served, "/load_lora_adapter", lora_name=method, lora_path=str(tmp_path / method))
        alone[method] = reply = language.generate(served, fields={"lora_path": method})
        ids = [triple[1] for triple in language.token_logprobs(reply)]
        scores = language.log_probs(model, language.PROMPT + ids)[len(language.PROMPT) - 1 : -1]
        language.assert_close(language.token_logprobs(reply), scores[range(len(ids)), ids])
    together = language.generate(served, [language.PROMPT] * len(alone), {"lora_path": list(alone)})
    assert [*map(language.token_logprobs, together)] == [
        *map(language.token_logprobs, alone.values())
    ]

    name = "model.layers.0.self_attn.q_proj.weight"
    reply = served.http.post(
        "/update_weights_from_tensor", content=message({name: base.state_dict()[name]})
    )
    assert reply.status_code == 400 and "is a DoRA" in reply.text
    os.utime(twin / "model.safetensors")
    reply = served.http.post(
        "/load_lora_adapter", json={"lora_name": "b", "lora_path": str(tmp_path / "dora")}
    )
    assert reply.status_code == 400 and "has changed since" in reply.text


def test_factors_that_do_not_fit_are_refused_by_their_cause(case, tmp_path):
    lokr = {"lokr_w1": (4, 4), "lokr_w2": (64, 64)}
    for cause, shapes in {
        "its layer needs [256, 256]": lokr | {"lokr_w2": (64, 32)},
        "lacks lokr_w2_a or lokr_w2_b": {"lokr_w1": (4, 4), "lokr_w2_a": (64, 2)},
        "several methods": lokr | {"hada_w1_a": (256, 2)},
        "LoKr with DoRA": lokr | {"dora_scale": (256, 1)},
        "Tucker": lokr | {"lokr_t2": (2, 2, 1, 1)},
        "has 256 outputs": {
            "lora_A.weight": (2, 256),
            "lora_B.weight": (256, 2),
            "dora_scale": (9, 1),
        },
    }.items():
        tensors = {
            f"transformer_blocks.0.attn.to_q.{key}": torch.ones(shape)
            for key, shape in shapes.items()
        }
        save_file(tensors, path := tmp_path / "a.safetensors")
        assert cause in refusal("generate", "a", "--model", case.folder, "--lora", path)
