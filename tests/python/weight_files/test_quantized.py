"""`--quantization`, and the promises that quantized models keep."""

import json
from pathlib import Path

import gguf
import psutil
import pytest
import torch
from files_support import Case, every_type, succeeds
from safetensors.torch import load, load_file, save_file

import rollflow
from tools.records import twins
from tools.serving import message, post, replay_drift
from tools.weight_files import ggufs, layouts, scaled

DEMO = Path(__file__).parents[3] / "assets/demo"


@pytest.fixture
def case(request, models, tmp_path):
    return Case(getattr(request, "param", "flux.1-dev"), models, tmp_path)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_packing_agrees_with_pytorchs_rounding_of_each_row(case, kind):
    for component in ("transformer", "text_encoder", "text_encoder_2"):
        for name, module in getattr(case.pipe, component).named_modules():
            if isinstance(module, torch.nn.Linear) and ("block" in name or "layers" in name):
                file = scaled.File()
                file.add("weight", module.weight.data, "by row" if kind == "fp8" else kind)
                module.weight.data = file.dequantized["weight"]
    case.assert_agrees("--quantization", kind)
    case.roll_out("--quantization", kind, sde={}, outputs=[])
    assert case.header()["engine"]["quantization"] == kind
    assert "warning" not in succeeds("replay", case.trajectory, "--max-drift", 0).stderr
    plain = succeeds("replay", case.trajectory, "--quantization", "none")
    assert f"quantization {kind} drifts" in plain.stderr


def rolled(served, case, **fields):
    request = case.request | {"seed": None, "seeds": [5], "sde": {}} | fields
    reply = served.http.post("/v1/rollouts", json=request).raise_for_status()
    tensors = load(reply.content)
    return reply.content, [tensors[name][-1].tolist() for name in ("latents", "log_probs")]


@pytest.mark.parametrize("source", ["gguf", "scaled", "packed"])
def test_the_bits_are_the_same_in_any_batch_in_replay_after_sleep_and_on_two_ranks(
    case, start, source, tmp_path
):
    flags, path = f"--model {case.folder} --quantization fp8", tmp_path / "denoiser"
    if source == "gguf":
        ggufs.write(gguf.GGUFWriter(path, "flux"), case.original(), every_type())
    elif source == "scaled":
        file = scaled.mixed(case.original())
        save_file(file.tensors, path, file.metadata)
    flags += f" --transformer-path {path}" if path.exists() else ""
    served = start(flags)
    trajectory, alone = rolled(served, case)
    assert rolled(served, case, seeds=[1, 2, 3, 5], samples_per_prompt=4)[1] == alone
    for engine in (served, start(f"{flags} --tp 2 --threads 1")):
        assert replay_drift(engine, trajectory) == 0
        post(engine, "/release_memory_occupation")
        post(engine, "/resume_memory_occupation")
        assert rolled(engine, case)[1] == alone
        post(
            engine,
            "/update_weights_from_disk",
            model_path=str(path if path.exists() else case.folder),
        )
        assert rolled(engine, case)[1] == alone
    if source == "gguf":
        weights = {f"transformer.{name}": x for name, x in case.weights("transformer").items()}
        reply = served.http.post("/update_weights_from_tensor", content=message(weights))
        assert reply.status_code == 400 and "reads and does not write" in reply.text
        assert rolled(served, case)[1] == alone


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sync_packs_as_loading_does(case, start, ranks, tmp_path):
    model = case.pipe.transformer.bfloat16()
    for parameter in model.parameters():
        parameter.data *= 1.1
    model.save_pretrained(tmp_path / "trained")
    flags = f"--model {case.folder} --quantization int8"
    expected = rolled(start(f"{flags} --transformer-path {tmp_path / 'trained'}"), case)[1]
    served = start(f"{flags} --tp {ranks}")
    assert rolled(served, case)[1] != expected
    with rollflow.connect(served.url) as client:
        client.sync_weights(model)
    assert rolled(served, case)[1] == expected


@pytest.mark.parametrize("kind", ["Q4_K", "fp8"])
def test_resident_memory_follows_the_files_size(start, kind, tmp_path):
    def resident(heads):
        folder, path = tmp_path / str(heads), tmp_path / f"{heads}.file"
        shape = {
            "num_attention_heads": heads,
            "attention_head_dim": 128,
            "axes_dims_rope": [16, 56, 56],
        }
        twins.lay_out("qwen-image", folder, {"transformer": shape})
        listed = json.loads((folder / "weights.json").read_text())
        shapes = listed["transformer/diffusion_pytorch_model.safetensors"]["tensors"]
        tensors = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        if kind == "fp8":
            save_file({name: x.to(scaled.E4M3) for name, x in tensors.items()}, path)
        else:
            ggufs.write(
                gguf.GGUFWriter(path, "qwen_image"),
                layouts.denoiser("qwen", tensors),
                ggufs.only(gguf.GGMLQuantizationType[kind]),
            )
        served = start(f"--model {folder} --components transformer --transformer-path {path}")
        return psutil.Process(served.process.pid).memory_info().rss, path.stat().st_size

    (small, small_file), (large, large_file) = resident(2), resident(12)
    print(f"{(large - small) / (large_file - small_file):.3f} times {large_file} bytes")
    assert large - small <= 1.15 * (large_file - small_file)


@pytest.mark.parametrize("kind", ["older", "e4m3", "e5m2", "by row", "int8"])
def test_a_sync_of_a_files_own_values_changes_nothing(case, start, kind, tmp_path):
    file = scaled.mixed(case.original(), (kind,))
    save_file(file.tensors, path := tmp_path / "denoiser", file.metadata)
    case.take(file.dequantized)
    served = start(f"--model {case.folder} --transformer-path {path} --dtype f32")
    assert served.http.get("/model_info").json()["weight_files"]["transformer"]["path"] == str(path)
    before = rolled(served, case)[1]
    with rollflow.connect(served.url) as client:
        client.sync_weights(case.pipe.transformer)
    trajectory, after = rolled(served, case)
    assert after == before
    case.trajectory.write_bytes(trajectory)
    assert "has weight version 1" in succeeds("replay", case.trajectory).stderr


def test_check_passes_on_a_gguf(tmp_path):
    weights = load_file(DEMO / "transformer/diffusion_pytorch_model.safetensors")
    writer = gguf.GGUFWriter(path := tmp_path / "denoiser", "sd3")
    ggufs.write(writer, weights, ggufs.only(gguf.GGMLQuantizationType.Q8_0))
    report = succeeds("check", "--model", "demo", "--transformer-path", path).stdout
    assert " 0 missed, 0 skipped" in report and "an unchanged sync" in report
