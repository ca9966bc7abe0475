"""SGLang's launch lines. What cannot change a result is accepted, and the rest refused by name."""

import json
import re
import subprocess

import pytest
from conftest import BINARY

import rollflow
from rollflow._engine import check_keywords
from rollflow.errors import StartFailed
from rollflow.ray._placement import OPTION_ALIASES

LINE = (
    "--model-path dummy --trust-remote-code --tp 1 --ep 1 --mem-fraction 0.7 --page-size 16 "
    "--attention-backend fa3 --chunked-prefill-size -1 --cuda-graph-bs 1 2 4 --kv-cache-dtype auto "
    "--dit-cpu-offload false --enable-torch-compile --load-format safetensors --nccl-port 1234"
)


def config(*flags):
    return subprocess.run([BINARY, "config", "--json", *flags], capture_output=True, text=True)


def values(done):
    assert done.returncode == 0, done.stderr
    return {name: option["value"] for name, option in json.loads(done.stdout)["options"].items()}


def test_a_launch_line_resolves_as_it_would_without_them():
    expected = values(config("--model", "dummy", "--mem-fraction-static", "0.7"))
    assert values(config(*LINE.split())) == expected
    for spelled, level in ("warn", "warning"), ("INFO", "info"), ("critical", "error"):
        assert values(config("--model", "dummy", "--log-level", spelled))["log_level"] == level
    help_text = subprocess.check_output([BINARY, "serve", "--help"], text=True)
    assert "--trust-remote-code" not in help_text


def test_a_fleet_knows_every_spelling_of_the_options_that_it_places_by():
    help_text = subprocess.check_output([BINARY, "serve", "--help"], text=True).replace("-", "_")
    placed_by = {"model", "device", "threads", "base_gpu_id", "nnodes", "num_gpus", "cfg_parallel"}
    placed_by |= {"tp_size", "pp_size", "sp_size"}
    spellings = {
        alias: name
        for name, text in re.findall(r"(?m)^ {6}__(\w+)(.*(?:\n {10}.*)*)", help_text)
        for aliases in re.findall(r"\[alias(?:es)?: (.*)\]", text)
        for alias in re.findall(r"__(\w+)", aliases)
        if name in placed_by
    }
    assert spellings == OPTION_ALIASES


@pytest.mark.filterwarnings("error")
def test_files_and_keywords_take_them_even_when_strict(tmp_path):
    text = "skip-server-warmup = true\nquantization = false\ntransformer_path = ''"
    (file := tmp_path / "a.toml").write_text(text)
    keywords = {"trust_remote_code": True, "gpu_id_step": 1, "log_level": "WARN"}
    with rollflow.Engine(config=file, strict_config=True, **keywords) as engine:
        assert engine.get("/server_info")["log_level"] == "warning"
    assert "give each request its seed" in check_keywords({"random_seed": 0})[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_cache_dtype", "fp8_e5m2"),
        ("load_format", "dummy"),
        ("chat_template", "chatml"),
        ("reasoning_parser", "gpt-oss"),
        ("ring_degree", "2"),
        ("trust_remote_code", "Qwen/Qwen3-4B"),
    ],
)
def test_what_would_change_a_result_is_refused_by_name(name, value):
    done = config("--model", "dummy", f"--{name.replace('_', '-')}", value)
    assert done.returncode == 2 and name in done.stderr.replace("-", "_")
    with pytest.raises(StartFailed, match=name):
        rollflow.Engine(**{name: value})
