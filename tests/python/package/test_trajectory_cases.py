"""The table of changed trajectory files, which `tests/suite/trajectory_cases.rs` runs too."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollflow import Trajectory
from rollflow.errors import InvalidRequest
from tools.serving import header, message

TESTS = Path(__file__).parents[2]
FILES = json.loads((TESTS / "records/trajectory_cases.json").read_text())["files"]
CASES = [
    pytest.param(file, case, id=f"{file}: {case['change']}")
    for file, cases in FILES.items()
    for case in cases
]
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I64": torch.int64, "U8": torch.uint8}


def patched(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = target | {key: patched(target.get(key, {}), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if key not in patch or value is not None}


def changed_file(file, case):
    path = TESTS / f"formats/{file}.safetensors"
    tensors = load_file(path)
    for name, spec in case.get("tensors", {}).items():
        if spec is None:
            del tensors[name]
        else:
            values = np.resize([float(value) for value in spec["values"]], math.prod(spec["shape"]))
            tensors[name] = torch.tensor(values).to(DTYPES[spec["dtype"]]).view(spec["shape"])
    return message(tensors, **patched(header(path.read_bytes()), case.get("json", {})))


@pytest.mark.parametrize(("file", "case"), CASES)
def test_a_changed_file_opens_or_is_refused_as_the_table_says(file, case, tmp_path):
    (path := tmp_path / "changed").write_bytes(changed_file(file, case))
    if case["error"] is None or case.get("binary_only"):
        assert Trajectory.load(path).tensors.keys() == load_file(path).keys()
    else:
        with pytest.raises(InvalidRequest, match=f"changed: .*{re.escape(case['error'])}"):
            Trajectory.load(path)
