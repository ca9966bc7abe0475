"""`generate --prompts` with Parquet that pyarrow writes, and folders as `datasets` reads them."""

import datetime
import decimal
import json
import random
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY

from tools.serving import header

QUICK = ["--size=8x8", "--steps=1", "--cfg-scale=1", "--threads=1"]
PROMPTS = ["a red circle", "un carré\nbleu", "猫"]


def run(command, prompts, output, *flags, **options):
    line = [BINARY, command, "--prompts", prompts, "-o", output, *QUICK, *flags]
    return subprocess.run(line, capture_output=True, timeout=60, **options)


def generate(prompts, *flags):
    done = run("generate", prompts, prompts.parent / "out", *flags)
    assert done.returncode == 0, done.stderr
    lines = (prompts.parent / "out/metadata.jsonl").read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines]


def test_datasets_loads_a_folder_whatever_the_columns(tmp_path):
    import datasets

    first = {"file_name": "a.jpg", "video": "v", "seed": 7, "input_seed": "x", "mixed": 1}
    first |= {"score": 1, "big": 2**64 - 1, "parts": [{"box_file_name": "b", "at": ["above", 0]}]}
    second = {"mixed": {"a": [True]}, "score": 0.5, "late": [], "image": "absent.png"}
    rows = [{"prompt": PROMPTS[0]} | first, {"caption": PROMPTS[1]} | second, PROMPTS[2]]
    (file := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = generate(file, "-n", "2", "--drop-columns", "image")
    loaded = datasets.load_dataset(
        "imagefolder", data_dir=str(tmp_path / "out"), cache_dir=str(tmp_path / "cache")
    )
    assert list(loaded) == ["train"]
    samples = list(loaded["train"])
    assert [sample["prompt"] for sample in samples[::2]] == PROMPTS
    for line, sample in zip(lines, samples, strict=True):
        inside = json.loads(sample["image"].info["rollflow"])["request"]
        assert inside["seed"] == sample["seed"] == line["seed"]
        assert inside["prompts"] == [sample["prompt"]]
    expected = {"input_filename": "a.jpg", "input_video": "v", "input_seed_": 7, "input_seed": "x"}
    expected |= {"seed": 7, "mixed": "1", "score": 1.0, "big": str(2**64 - 1)}
    expected |= {"parts": [{"box_filename": "b", "at": ["above", "0"]}]}
    assert {name: samples[0][name] for name in expected} == expected
    assert json.loads(samples[2]["mixed"]) == second["mixed"]
    assert (samples[2]["score"], samples[2]["caption"]) == (0.5, PROMPTS[1])


def test_parquet_columns_are_kept(tmp_path):
    nested = [[{"class": "cup", "count": 3, "tags": ["a", None]}], [], None]
    columns = {"id": [1, None, -3], "nested": nested, "flag": [True, False, None]}
    table = pa.table(
        columns
        | {
            "Prompt": pa.array(PROMPTS).dictionary_encode(),
            "seed": [42.0, float("nan"), None],
            "day": [datetime.date(2024, 2, 29)] * 3,
            "price": [decimal.Decimal("-1.50")] * 3,
            "raw": [b"\xff\x00"] * 3,
            "counts": pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(table, file := tmp_path / "p.parquet", row_group_size=2)
    lines = generate(file)
    assert [line["prompt"] for line in lines] == PROMPTS
    assert {name: [line[name] for line in lines] for name in columns} == columns
    names = ["seed", "day", "price", "raw", "counts"]
    assert [lines[0][name] for name in names] == [42, "2024-02-29", "-1.50", "/wA=", {"a": 1}]


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
def test_a_rollout_reads_parquet_from_a_pipe(tmp_path, compression):
    table = pa.table({"negative_prompt": [None, "blur", ""], "text": [*map(str.encode, PROMPTS)]})
    pq.write_table(table, file := tmp_path / "p", compression=compression, data_page_version="2.0")
    done = run("rollout", "-", tmp_path / "t", "--prompts-format=parquet", input=file.read_bytes())
    assert done.returncode == 0, done.stderr
    request = header((tmp_path / "t").read_bytes())["request"]
    assert (request["prompts"], request["negative_prompts"]) == (PROMPTS, ["", "blur", ""])


@pytest.mark.parametrize(
    "columns, compression, expected",
    [
        ({"prompt": ["a", None]}, "snappy", b"row 2: its `prompt` is not a string"),
        ({"question": ["a"]}, "snappy", b"no `prompt` column, only [question]"),
        ({"prompt": pa.array([], pa.string())}, "snappy", b"no prompts"),
        ({"prompt": ["a"]}, "brotli", b"save it with Snappy, Zstandard or gzip"),
    ],
)
def test_parquet_that_cannot_serve_says_why(tmp_path, columns, compression, expected):
    pq.write_table(pa.table(columns), file := tmp_path / "p.parquet", compression=compression)
    done = run("generate", file, tmp_path / "out")
    assert done.returncode == 2 and expected in done.stderr, done.stderr


def test_damaged_parquet_is_an_error_of_one_line(tmp_path):
    table = pa.table({"prompt": PROMPTS, "nested": [[{"a": 1}], [], None]})
    pq.write_table(table, file := tmp_path / "p.parquet", store_schema=False, compression="none")
    whole, choose = file.read_bytes(), random.Random(0)
    places = choose.sample(range(len(whole)), 60)
    changed = [whole[:at] + choose.randbytes(1) + whole[at + 1 :] for at in places]
    refused = 0
    for damaged in [b"", whole[:-9], *changed]:
        file.write_bytes(damaged)
        # A change that leaves the file readable gets as far as the model.
        done = run("generate", file, tmp_path / "out", "--model=absent")
        assert done.returncode == 2 and done.stderr.count(b"\n") == 1, done.stderr
        refused += b"not a readable Parquet file" in done.stderr
    assert refused > 10
