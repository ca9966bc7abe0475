"""Feeds damaged inputs to our own parsers, in a server and a command that it starts itself.

python -m tools.fuzz BINARY [--cases N] [--seed N]

An input may be taken or refused. It is a fault if the reply is a 5xx, if a refusal gives no reason
or changes the weight version, or if the command does anything but succeed or print one error.
"""

import argparse
import copy
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from tools.records import twins
from tools.serving import Served, header, message, serving

NUMBERS = [0, 1, 2, 3, 7, -1, 0.5, -0.0, 1e-320, 1e38, 1e300, 2**31, 2**32, 2**62, 2**63, 2**64 - 1]
WORDS = ["", " ", ".", "..", "_", "\0", "\n", "é", "İ", "猫", "(", ".*", "0", "-1", "9" * 30, "nan"]
WORDS += ["F32", "BF16", "U8", "I64", "F8_E4M3", "torch.float16", "1e99GiB", "cuda:", "a" * 5000]
WORDS += [".alpha", ".diff", ".diff_b", ".lora_A", ".weight", "base_model.model.", "lora_te1_"]
VALUES: list[Any] = [*NUMBERS, *WORDS, None, True, False, [], [[]], [0], [2**40] * 3, {}, {"": 0}]
SHAPES = [(), (0,), (1,), (0, 36), (2, 0), (1, 1), (2, 36), (64, 2), (2, 36, 1, 1), (108, 2), (36,)]
LIMITS = "--max-pixels 4096 --max-rows 8 --max-steps 8 --max-frames 9"
REQUEST = {"prompts": ["a"], "negative_prompts": ["b"], "width": 16, "height": 16, "steps": 2}
REQUEST |= {"samples_per_prompt": 2, "max_sequence_length": 4, "cfg_scale": 2, "seeds": [1, 2]}
REQUEST |= {"sde": {"rule": "flow", "noise_level": 0.7, "steps": [0]}, "keep": [0, 1]}
REQUEST |= {"sigmas": [1, 0.5, 0], "outputs": ["conditions", "means"], "latent_dtype": "bf16"}
# None of these names a host or a model, so no change to them can send the command anywhere.
OPTIONS: dict[str, Any] = {"port": 0, "threads": 2, "tp_size": 1, "pp_size": 1, "num_gpus": 1}
OPTIONS |= {"max_reply_bytes": "8GiB", "request_timeout": 1.5, "mem_fraction_static": 0.5}
OPTIONS |= {"dtype": "bf16", "device": "cpu", "enable_lora": True, "components": ["vae"]}
OPTIONS |= {"max_queued_requests": 4, "allowed_hosts": "a,b", "api_key": "key", "sp_size": 1}


class Fuzzer:
    def __init__(self, binary: Path, served: Served, folder: Path, seed: int) -> None:
        self.binary, self.served, self.folder = binary, served, folder
        self.random = random.Random(seed)
        self.trajectory = served.http.post("/v1/rollouts", json=REQUEST).raise_for_status().content

    def mutate_text(self, text: str) -> str:
        start = self.random.randint(0, len(text))
        end = min(len(text), start + self.random.choice([0, 0, 1, 8]))
        return text[:start] + self.random.choice([*WORDS, text[start:end] * 2]) + text[end:]

    def mutate(self, value: Any) -> Any:
        """Returns `value` with one change, at any depth."""
        choose = self.random.choice
        if isinstance(value, str) and choose([True, False]):
            return self.mutate_text(value)
        if isinstance(value, int) and choose([True, False]):
            return choose([value + 1, value - 1, 2 * value, value // 2])
        if not isinstance(value, (dict, list)) or not value or self.random.random() < 0.1:
            return choose(VALUES)
        value = copy.copy(value)
        index: Any = choose(list(value) if isinstance(value, dict) else range(len(value)))
        match self.random.randrange(8), value:
            case 0, _:
                del value[index]
            case 1, dict():
                value[self.mutate_text(index)] = value.pop(index)
            case 1, list():
                value.append(value[index])
            case _:
                value[index] = self.mutate(value[index])
        return value

    def corrupt_byte(self, data: bytes) -> bytes:
        index = self.random.randrange(len(data))
        tail = self.random.choice([b"", self.random.randbytes(1) + data[index + 1 :]])
        return data[:index] + tail

    def corrupt_message(self, document: bytes) -> bytes:
        """A tensor message with a change in its JSON, its safetensors header or its bytes."""
        end = 8 + int.from_bytes(document[:8], "little")
        table, data, fields = json.loads(document[8:end]), document[end:], header(document)
        match self.random.randrange(6):
            case 0:
                return self.corrupt_byte(document[:end]) + data
            case 1:
                index = self.random.randrange(len(data)) & ~3
                data = data[:index] + b"\xff\x7f\xff\x7f" + data[index + 4 :]
            case 2:
                table = self.mutate(table)
            case _:
                for _ in range(self.random.randint(1, 2)):
                    fields = self.mutate(fields)
                table["__metadata__"]["rollflow"] = json.dumps(fields)
        text = json.dumps(table).encode()
        return len(text).to_bytes(8, "little") + text + data

    def call(self, method: str, route: str, body: bytes) -> str:
        def version() -> str:
            return self.served.http.get("/get_weight_version").text

        before = version()
        reply = self.served.http.request(method, route, content=body)
        if reply.is_success:
            return "taken"
        if reply.is_client_error and reply.json()["error"]["message"] and version() == before:
            return "refused"
        return f"{route} answered {reply.status_code} {reply.text[:300]} to {body[:3000]!r}"

    def request(self) -> str:
        tensors = {"initial_latents": torch.ones(2, 16, 2, 2)}
        tensors |= {
            "conditions.embeds": torch.ones(1, 3, 72),
            "conditions.pooled": torch.ones(1, 52),
        }
        return self.call("POST", "/v1/rollouts", self.corrupt_message(message(tensors, **REQUEST)))

    def replay(self) -> str:
        return self.call("POST", "/v1/replays", self.corrupt_message(self.trajectory))

    def manifest(self) -> str:
        listed = [
            {"name": f"transformer.{name}.bias", "shape": [length], "dtype": "torch.float32"}
            | {"start_idx": start, "end_idx": start + 4 * length, "numel": 4 * length}
            for name, length, start in (("proj_out", 64, 0), ("context_embedder", 36, 256))
        ]
        fields = {"manifest": listed, "target_modules": ["transformer"], "weight_version": 3}
        body = message({"bucket": torch.zeros(400, dtype=torch.uint8)}, **fields)
        return self.call("POST", "/update_weights_from_tensor", self.corrupt_message(body))

    def tensors(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        name = self.random.choice(list(shapes))
        match self.random.randrange(4):
            case 0:
                shapes[name] = self.random.choice(SHAPES)
            case 1:
                shapes[self.mutate_text(name)] = shapes.pop(name)
            case 2:
                stem = name.split(".lora")[0]
                shapes = {
                    name.replace(stem, new): shape
                    for new in [self.mutate_text(stem)]
                    for name, shape in shapes.items()
                }
            case _:
                shapes[self.mutate_text(name)] = self.random.choice(SHAPES)
        value = self.random.choice([0.01, 0.01, 0.01, 0.0, 3e38, float("nan")])
        return {name: torch.full(shape, value) for name, shape in shapes.items()}

    def adapter(self) -> str:
        shapes: dict[str, tuple[int, ...]] = {"transformer.proj_out.lora_A.weight": (2, 36)}
        shapes["transformer.proj_out.lora_B.weight"] = (64, 2)
        config = {"r": 2, "lora_alpha": 4, "use_rslora": True, "alpha_pattern": {"proj_out": 1}}
        if self.random.randrange(2):
            body = message(self.tensors(shapes), peft_config=config)
        else:
            whole = {name: torch.ones(shape) for name, shape in shapes.items()}
            config |= {"rank_pattern": {"p.*": 2}}
            body = self.corrupt_message(message(whole, peft_config=config))
        return self.call("PUT", "/v1/adapters/a", body)

    def adapter_file(self) -> str:
        stem = "lora_unet_joint_blocks_0_x_block_attn_qkv"
        shapes: dict[str, tuple[int, ...]] = {
            f"{stem}.alpha": (),
            f"{stem}.lora_up.weight": (108, 2),
        }
        shapes |= {f"{stem}.lora_down.weight": (2, 36), "transformer.proj_out.diff_b": (64,)}
        saved = {"lora_adapter_metadata": json.dumps(self.mutate({"transformer.r": 2}))}
        file = self.folder / "adapter.safetensors"
        file.write_bytes(save(self.tensors(shapes), self.random.choice([None, None, saved])))
        body = {"lora_nickname": "a", "lora_path": str(file)}
        return self.call("POST", "/v1/set_lora", json.dumps(body).encode())

    def configuration(self) -> str:
        options = self.mutate(self.random.choice([OPTIONS, self.mutate(OPTIONS)]))
        text = json.dumps(options, ensure_ascii=False)
        name = "options.json"
        if isinstance(options, dict) and self.random.randrange(2):
            name = "options.toml"
            lines = (f"{json.dumps(k)} = {json.dumps(v)}" for k, v in options.items())
            text = "\n".join(["[server]", *lines])
        data = text.encode(self.random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
        file = self.folder / name
        file.write_bytes(self.random.choice([data, self.corrupt_byte(data)]))
        command = [str(self.binary), "config", "--model", "demo", "--config", str(file)]
        done = subprocess.run(command, capture_output=True, timeout=60)
        if done.returncode == 0:
            return "taken"
        errors = [line for line in done.stderr.splitlines() if not line.startswith(b"info: ")]
        if done.returncode == 2 and len(errors) == 1:
            return "refused"
        return f"exit {done.returncode} with {done.stderr[:300]!r} for {file.read_bytes()[:3000]!r}"


TARGETS: dict[str, Callable[[Fuzzer], str]] = {
    "request": Fuzzer.request,
    "trajectory": Fuzzer.replay,
    "manifest": Fuzzer.manifest,
    "adapter": Fuzzer.adapter,
    "adapter file": Fuzzer.adapter_file,
    "configuration": Fuzzer.configuration,
}


def fuzz(binary: Path, cases: int, seed: int) -> Iterator[tuple[str, Counter[str]]]:
    """For each target, how often it was `taken` or `refused`, and any faults in words."""
    with tempfile.TemporaryDirectory() as scratch:
        twin = twins.build("sd3.5-medium", Path(scratch))
        for name, target in TARGETS.items():
            flags = f"{LIMITS} --lora-scaling extended --enable-lora={'adapter' in name}".split()
            with serving(binary, "--model", str(twin), *flags) as served:
                fuzzer = Fuzzer(binary, served, Path(scratch), seed)
                yield name, Counter(target(fuzzer) for _ in range(cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--cases", type=int, default=20_000, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    args, faults = parser.parse_args(), 0
    for name, outcomes in fuzz(args.binary, args.cases, args.seed):
        print(f"{name}: {outcomes.pop('taken', 0)} taken, {outcomes.pop('refused', 0)} refused")
        print(*list(outcomes)[:10], sep="\n", flush=True)
        faults += outcomes.total()
    sys.exit(f"{faults} faults" if faults else 0)
