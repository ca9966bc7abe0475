"""Single files of every layout and type, against diffusers with the same weights dequantized."""

import json
import os
import shutil

import gguf
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from files_support import NAMES, Case, every_type, prefixed, refusal, succeeds
from mock_hub import Hub
from safetensors.torch import load_file, save_file

from tools.weight_files import ggufs, layouts, scaled

FAMILIES = ["sd3.5-medium", "flux.1-dev", "klein-4b", "qwen-image", "wan2.1-1.3b"]
FAMILIES += ["flux.1-fill", "flux.2-dev", "qwen-image-edit-2511", "qwen-image-2.1", "z-image"]
FAMILIES += ["wan2.1-i2v-14b"]
COMFY = "model.diffusion_model."


@pytest.fixture
def case(request, models, tmp_path):
    return Case(getattr(request, "param", "flux.1-dev"), models, tmp_path)


@pytest.mark.parametrize("case", FAMILIES, indirect=True)
def test_a_denoiser_agrees_in_its_makers_layout_in_fp8_and_int8_and_as_gguf(case, tmp_path):
    original = case.original()
    # No name says what a file holds.
    save_file(original, path := tmp_path / "weights")
    case.take(original)
    case.assert_agrees("--transformer-path", path)

    file = scaled.mixed(original)
    newer_norms = layouts.renamed(
        prefixed(COMFY, {k: x[None] if not x.ndim else x for k, x in file.tensors.items()}),
        {r"_norm\.scale": "_norm.weight"},
    )
    save_file(newer_norms, path, file.metadata)
    case.take(file.dequantized)
    case.assert_agrees("--transformer-weights-path", path)
    types = {"bf16", "fp8_e4m3", "fp8_e5m2", "int8", "int8_convrot"}
    assert set(case.header()["weight_files"]["transformer"]["types"]) == types

    case.take(
        ggufs.write(gguf.GGUFWriter(path, layouts.family_of(case.name)), original, every_type())
    )
    case.assert_agrees("--transformer-path", path)
    stored = case.header()["weight_files"]["transformer"]["types"]
    assert {name.upper() for name in stored} == {*NAMES.split(), "F32"}


@pytest.mark.parametrize("case", ["sd3.5-medium", "wan2.1-1.3b"], indirect=True)
def test_ggufs_whose_converters_changed_shapes_agree(case, tmp_path):
    original = case.original()
    tensors = prefixed(COMFY, ggufs.fold_axes(original))
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "pig")
    writer.add_custom_alignment(64)
    narrow = next(name for name, x in tensors.items() if x.shape[1:] in ((72,), (96,)))
    writer.add_array(f"comfy.gguf.orig_shape.{narrow}", list(tensors[narrow].shape))
    tensors[narrow] = tensors[narrow].view(-1, 256)
    read = ggufs.write(writer, tensors, ggufs.only(gguf.GGMLQuantizationType.Q4_K))
    case.take({name: read[COMFY + name].view(x.shape) for name, x in original.items()})
    case.assert_agrees("--transformer-path", path)


@pytest.mark.parametrize("case", ["wan2.2-t2v-a14b"], indirect=True)
def test_each_expert_takes_its_own_file_and_a_replay_finds_both(case, tmp_path):
    flags = []
    for expert, suffix in (("transformer", ""), ("transformer_2", "@transformer_2")):
        file = scaled.mixed(case.original(expert), ("older",))
        save_file(file.tensors, path := tmp_path / f"{expert}.safetensors")
        case.take(file.dequantized, expert)
        flags += ["--transformer-path", f"{path}{suffix}"]
    case.request["steps"] = 6
    case.assert_agrees(*flags)

    case.roll_out(*flags, sde={}, outputs=[])
    assert "warning" not in succeeds("replay", case.trajectory, "--max-drift", 0).stderr
    other = succeeds("replay", case.trajectory, "--transformer-path", path)
    assert "has other weights" in other.stderr and "max 0\n" not in other.stdout
    assert "@transformer_2" in refusal("generate", "a", "--model", case.folder, *flags[:2] * 2)


@pytest.mark.parametrize("case", ["flux.1-dev", "wan2.1-1.3b"], indirect=True)
def test_t5_and_umt5_agree_in_fp8_and_as_gguf(case, tmp_path):
    name = "text_encoder_2" if case.name.startswith("flux") else "text_encoder"
    encoder, weights = getattr(case.pipe, name), case.weights(name)
    del weights["encoder.embed_tokens.weight"]
    flags = ("--component-path", f"{name}={(path := tmp_path / 'encoder')}")

    def assert_agrees(dequantized):
        tied = {"encoder.embed_tokens.weight": dequantized["shared.weight"]}
        encoder.load_state_dict(dequantized | tied)
        case.assert_agrees(*flags)

    file = scaled.mixed(weights, ("e4m3", "older"))
    save_file(file.tensors | {"spiece_model": torch.ones(9, dtype=torch.uint8)}, path)
    assert_agrees(file.dequantized)
    names = ggufs.llama_cpp_names("t5encoder", list(weights), 2)
    tensors = {names[ours]: x for ours, x in weights.items()}
    read = ggufs.write(gguf.GGUFWriter(path, "t5encoder"), tensors, every_type())
    assert_agrees({ours: read[theirs] for ours, theirs in names.items()})
    if case.name.startswith("wan"):
        save_file(layouts.renamed(weights, layouts.UMT5), path)
        assert_agrees(weights)


@pytest.mark.parametrize("case", ["klein-4b"], indirect=True)
def test_a_language_models_gguf_serves_as_an_encoder(case, tmp_path):
    weights = case.weights("text_encoder")
    names = ggufs.llama_cpp_names("qwen3", list(weights), 28)
    tensors = {names[ours]: x for ours, x in weights.items() if ours != "lm_head.weight"}
    read = ggufs.write(gguf.GGUFWriter(path := tmp_path / "a", "qwen3"), tensors, every_type())
    dequantized = {ours: read[theirs] for ours, theirs in names.items() if theirs in read}
    case.pipe.text_encoder.load_state_dict(dequantized, strict=False)
    case.assert_agrees("--component-path", f"text_encoder={path}")


@pytest.mark.parametrize("case", ["qwen-image", "wan2.2-ti2v-5b"], indirect=True)
def test_wans_vaes_agree_in_their_original_layouts(case, tmp_path):
    """diffusers' loader has a converter only for the older one."""
    config = case.pipe.vae.config
    original = layouts.causal_vae(case.weights("vae"), config.num_res_blocks, "5b" in case.name)
    if "5b" in case.name:
        case.request["height"] = 64
    else:
        case.pipe.vae.load_state_dict(converters.convert_wan_vae_to_diffusers(dict(original)))
    assert not any("blocks" in name for name in original)
    save_file(original, path := tmp_path / "vae.safetensors")
    case.assert_agrees("--component-path", f"vae={path}")


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.mark.parametrize("case", ["sd3.5-medium"], indirect=True)
def test_an_all_in_one_file_downloads_only_what_it_lacks(case, hub, tmp_path):
    denoiser = scaled.mixed(case.original(), ("older",))
    case.take(denoiser.dequantized)
    vae = layouts.kl_vae({name: 1.1 * x for name, x in case.weights("vae").items()}, 4)
    config = case.pipe.vae.config
    case.pipe.vae.load_state_dict(converters.convert_ldm_vae_checkpoint(dict(vae), config))
    tensors = prefixed(COMFY, denoiser.tensors) | prefixed("first_stage_model.", vae)
    for name, clip in (("text_encoder", "clip_l"), ("text_encoder_2", "clip_g")):
        tensors |= prefixed(f"text_encoders.{clip}.transformer.", case.weights(name))
        tensors[f"text_encoders.{clip}.logit_scale"] = torch.tensor(1.0)
    # As in Stability's files, and diffusers puts the identity in its place.
    del tensors["text_encoders.clip_l.transformer.text_projection.weight"]
    case.pipe.text_encoder.text_projection.weight.data = torch.eye(24)
    save_file(tensors, path := tmp_path / "all.safetensors")

    files = (file for file in case.folder.rglob("*") if file.is_file())
    published = {str(file.relative_to(case.folder)): file.read_bytes() for file in files}
    hub.push(published | {"repacked/all.safetensors": path.read_bytes()})
    variables = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    case.assert_agrees(model=path, env=variables)
    downloaded = {file.parent.name for file in (tmp_path / "home").rglob("*.safetensors")}
    assert downloaded == {"text_encoder_3"}
    assert (tmp_path / "home/hub/models--stabilityai--stable-diffusion-3.5-medium").exists()
    case.assert_agrees(model="someone/models/repacked/all.safetensors", env=variables)
    assert case.header()["weight_files"]["vae"]["revision"] == hub.head

    described = json.loads(succeeds("inspect", path, "--json").stdout)["holds"]
    assert [part["kind"] for part in described.values()] == [
        "an SD3 denoiser",
        "a VAE",
        *["a CLIP text encoder"] * 2,
    ]
    matrices = sum(x.ndim == 2 for x in denoiser.dequantized.values())
    assert described[COMFY]["tensors"]["f8_e4m3, scaled"] == matrices


def test_a_folder_stands_in_with_its_own_configuration(case, tmp_path):
    shutil.copytree(
        case.folder, base := tmp_path / "base", ignore=shutil.ignore_patterns("transformer")
    )
    (base / "transformer").mkdir()
    shutil.copy(case.folder / "transformer/config.json", base / "transformer")
    model = case.pipe.transformer
    model.single_transformer_blocks = model.single_transformer_blocks[:1]
    model.register_to_config(num_single_layers=1)
    model.save_pretrained(tmp_path / "pruned/transformer")
    for path in ("pruned", "pruned/transformer/"):
        case.assert_agrees("--transformer-path", tmp_path / path, model=base)


def test_files_that_are_wrong_are_refused_by_their_cause(case, models, tmp_path):
    path, original = tmp_path / "wrong", case.original()
    layer = "double_blocks.0.img_attn.qkv"

    def why(tensors=None, flag="--transformer-path", model=case.folder, **metadata):
        if tensors:
            save_file({name: x for name, x in tensors.items() if x is not None}, path, metadata)
        return refusal("generate", "a", "--model", model, "-o", tmp_path / "a.png", flag, path)

    fp8 = scaled.mixed(original, ("older",)).tensors
    nan = fp8[f"{layer}.weight"].clone()
    nan.view(torch.uint8)[-1, -1] = 0xFF
    two, nvfp4 = torch.tensor(2.0), json.dumps({"layers": {layer: {"format": "nvfp4"}}})
    causes = {
        "nothing uses: double_blocks.0.img_attn.qkv.weight is F32": original
        | {f"{layer}.weight_scale": two},
        "elsewhere.scale_weight is a scale that nothing uses": fp8
        | {"elsewhere.scale_weight": two},
        "fits no layout of scales": fp8 | {f"{layer}.scale_weight": torch.ones(5)},
        "holds NaN": fp8 | {f"{layer}.weight": nan},
        "scale holds NaN or infinity": fp8 | {f"{layer}.scale_weight": two / 0},
        "is I8, and its scale is missing": original | {f"{layer}.weight": nan.view(torch.int8)},
        "FLUX.1-schnell and Klein have none": {
            k: x for k, x in original.items() if "guidance" not in k
        },
        "Nunchaku": original | {f"{layer}.wscales": two, f"{layer}.qweight": two.clone()},
        "bitsandbytes": original | {f"{layer}.weight.absmax": two},
        "it holds a VAE, but the model's transformer": case.weights("vae"),
        "it holds an adapter; give it with --lora": {f"{layer}.lora_down.weight": two},
    }
    for cause, tensors in causes.items():
        assert cause in why(tensors)
    assert '"nvfp4", which is not supported' in why(fp8, _quantization_metadata=nvfp4)
    assert "FLUX.1-schnell and Klein have none" in why(
        original, model=Case("flux.1-schnell", models, tmp_path).folder
    )
    assert "holds a FLUX.1 denoiser, not an adapter" in why(flag="--lora")
    assert "NAME=PATH" in why(flag="--component-path")
    path.write_bytes(path.read_bytes()[:-1])
    assert "truncated" in why()
    torch.save(original, path)
    assert "pickles are never read" in why()

    writer = gguf.GGUFWriter(path, "flux")
    writer.add_tensor(
        "a",
        torch.zeros(1, 136, dtype=torch.uint8).numpy(),
        raw_dtype=gguf.GGMLQuantizationType.IQ4_XS,
    )
    ggufs.write(writer, {}, every_type())
    assert "tensor a is IQ4_XS, which is not supported" in why()
    ggufs.write(gguf.GGUFWriter(path, "flux"), original, every_type())
    whole = path.read_bytes()
    for cause, content in {
        "truncated": whole[: len(whole) // 2],
        "header lies": whole[:8] + (1 << 60).to_bytes(8, "little") + whole[16:],
    }.items():
        path.write_bytes(content)
        assert cause in why() and cause in refusal("inspect", path)
    save_file(load_file(case.folder / "vae/diffusion_pytorch_model.safetensors"), path)
    assert "--component-path" in refusal("generate", "a", "--model", path)


def test_inspect_says_what_is_wrong_with_a_download(tmp_path):
    path = tmp_path / "model.gguf"
    contents = {
        "web page": b"<!DOCTYPE html><html></html>",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
        "truncated": b"",
    }
    for cause, content in contents.items():
        path.write_bytes(content)
        assert cause in refusal("inspect", path)
    assert f"name it, as in {path}" in refusal("generate", "a", "--model", tmp_path)
    save_file({"input_blocks.0.weight": torch.ones(2)}, path)
    assert "a model that rollflow does not know" in succeeds("inspect", path).stdout
