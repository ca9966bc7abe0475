"""What diffusers and transformers make of a subject, and of each change to it."""

import copy
import json
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from tools.records import language, pipelines, published, recipe, twins
from tools.records.files import write_json
from tools.records.models import Config
from tools.records.sweep.keys import ABSENT
from tools.records.sweep.subjects import INDEX, SUBJECTS, Change, changes, class_of, read

RECORDS = twins.RECORDS.parent / "sweep"

# It has special tokens, tokens that some changes add, and letters that the vocabularies lack.
PROMPT = "Two cats <new> on<|im_end|><|endoftext|> </s>a <extra_id_1>re\u0301d  12 moon's!"
PIXELS = 12
NEW_TOKENS = 3
MAX_REBUILT_VALUES = 1_000_000
MAX_ADDED_TENSORS = 40

Shapes = dict[str, list[int]]


def request_for(twin: str) -> Config:
    if twin in language.CONFIGS:
        request: Config = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        return request | {"prompts": [PROMPT]}
    side = 32 if twin.endswith("5b") else 16
    request = {"prompts": [PROMPT], "width": 2 * side, "height": side, "steps": 3}
    # SD3's must suit a doubled patch.
    request["height"] *= 2 if twin.startswith("sd3") else 1
    request |= {"rng": "torch", "seed": 3, "pixel_dtype": "f32"}
    # Klein's must leave some padding. The others' cut the prompt.
    request["max_sequence_length"] = 64 if twin.startswith("klein") else 24
    return request | {"cfg_scale": 1} | ({"frames": 5} if twin.startswith("wan") else {})


class Reference:
    """Loads anew only the component that has changed."""

    def __init__(self, folder: Path, request: Config) -> None:
        self.folder, self.request = folder, request
        self.components = pipelines.load(folder).components if (folder / INDEX).exists() else None

    def result(self, changed: str) -> list[float]:
        """Evenly spaced pixels; or the prompt's ids and then greedy log-probabilities."""
        if self.components is None:
            ids: list[int] = transformers.AutoTokenizer.from_pretrained(self.folder)(
                PROMPT
            ).input_ids
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=torch.float32
            )
            values = [*ids, *language.greedy(model, ids, NEW_TOKENS)[1]]
        else:
            kept = {k: v for k, v in self.components.items() if k != changed and v is not None}
            pixels = pipelines.pixels(pipelines.load(self.folder, **kept), self.request).flatten()
            values = pixels[:: len(pixels) // PIXELS + 1].tolist()
        if not all(map(math.isfinite, values)):
            raise ArithmeticError
        return [round(value, 5) for value in values]

    def outcome(self, change: Change) -> Config:
        component = change.path[0] if change.file == INDEX else change.file.split("/")[0]
        torch.manual_seed(0)
        try:
            return {"result": self.result(component)}
        except Exception as error:
            return {"fails": type(error).__name__}


@contextmanager
def replaced(path: Path, content: bytes) -> Iterator[None]:
    """The original is set aside, not overwritten, since loaded weights are mapped from it."""
    original = path.rename(path.with_name(f"{path.name}.original"))
    path.write_bytes(content)
    yield
    original.replace(path)


def applied(change: Change, config: Config) -> Config:
    inner = config = copy.deepcopy(config)
    for key in change.path[:-1]:
        inner = inner[key]
    inner[change.path[-1]] = change.value
    if change.value is ABSENT:
        del inner[change.path[-1]]
    return config


def shapes_for(folder: Path, file: str, kind: Any) -> Shapes | None:
    """The tensors that the configuration now calls for, unless the reference cannot build it."""
    config = read(folder / file)
    try:
        if issubclass(kind, diffusers.ModelMixin):
            return published.stored_shapes(config | {"_class_name": kind.__name__})
        if file == "config.json":
            kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
                transformers.CONFIG_MAPPING[config["model_type"]]
            ]
        has_head = "Qwen" in kind.__name__ or "Llama" in kind.__name__
        config["tie_word_embeddings"] = has_head and config.get("tie_word_embeddings", False)
        shapes = published.stored_shapes(config | {"architectures": [kind.__name__]})
    except Exception:
        return None
    return language.unfused(shapes) if file == "config.json" else shapes


def difference(old: Shapes, new: Shapes) -> list[Any]:
    """Each new shape, or none, with the tensors that take it: by place in `old`, or by name."""
    groups: dict[str, list[int | str]] = {}
    for place, name in enumerate(old | new):
        if old.get(name) != new.get(name):
            groups.setdefault(json.dumps(new.get(name)), []).append(place if name in old else name)
    return [[json.loads(shape), tensors] for shape, tensors in groups.items()]


def cases(reference: Reference, change: Change) -> Iterator[Config]:
    """A change that calls for other tensors is tried with the old ones, and with those."""
    folder, file = reference.folder, change.file
    case: Config = {"file": file, "path": change.path}
    case |= {} if change.value is ABSENT else {"value": change.value}
    case |= {} if change.may_be_refused else {"required": True}
    kind = class_of(folder, file) if Path(file).name == "config.json" else None
    with replaced(folder / file, json.dumps(applied(change, read(folder / file))).encode()):
        shapes = shapes_for(folder, file, kind) if kind else None
        listing = read(folder / "weights.json")
        weights = next((name for name in listing if Path(name).parent == Path(file).parent), "")
        if shapes is None or shapes == listing[weights]["tensors"]:
            yield case | reference.outcome(change)
            return
        stored = listing[weights]["tensors"]
        yield case | {"fails": "other tensors"}
        is_large = sum(map(math.prod, shapes.values())) > MAX_REBUILT_VALUES
        if is_large or len(shapes.keys() - stored.keys()) > MAX_ADDED_TENSORS:
            return
        with replaced(folder / weights, b""):
            recipe.write_file(folder, weights, listing[weights] | {"tensors": shapes})
            case |= {"weights": weights, "shapes": difference(stored, shapes)}
            yield case | reference.outcome(change)


def record(name: str) -> None:
    subject = SUBJECTS[name]
    request = request_for(subject.twin)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    diffusers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = twins.build(subject.twin, Path(scratch))
        before = {path: path.read_text() for path in folder.rglob("*.json")}
        subject.prepare(folder)
        files = {
            str(path.relative_to(folder)): read(path)
            for path in sorted(folder.rglob("*.json"))
            if before.get(path) != path.read_text()
        }
        reference = Reference(folder, request)
        result = reference.result("")
        swept = [case for change in changes(subject, folder) for case in cases(reference, change)]
    for case in swept:
        if case.get("result") == result:
            del case["result"]
    whole = {"twin": subject.twin, "files": files, "request": request, "result": result}
    write_json(RECORDS / f"{name}.json", whole | {"cases": swept}, depth=2)
