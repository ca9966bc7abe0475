"""Runs Miles' `train_diffusion.py` on a CPU, with stand-ins for SGLang, W&B and CUDA.

`python miles_support.py ray FLAGS` uses a Ray cluster. With `inline`, each actor is an object in
this process, which saves importing PyTorch in every one of them.
"""

import base64
import contextlib
import dataclasses
import hashlib
import importlib.machinery
import runpy
import sys
import types
from multiprocessing.reduction import ForkingPickler

import psutil
import requests


@dataclasses.dataclass
class ServerArgs:
    attention_backend: str | None = None

    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--attention-backend")
        parser.add_argument("--dit-precision")
        parser.add_argument("--sp-degree", type=int)
        parser.add_argument("--enable-cfg-parallel", action="store_true")
        parser.add_argument("--vae-slicing", action="store_true")


class FlattenedTensorBucket:
    def __init__(self, named_tensors):
        from test_payloads import bucket

        flat = bucket(dict(named_tensors))
        self.get_metadata = lambda: flat["metadata"]
        self.get_flattened_tensor = lambda: flat["flattened_tensor"]


def serialize(payload, output_str):
    return base64.b64encode(ForkingPickler.dumps(payload)).decode()


def checksum(pairs):
    parts = (name.encode() + tensor.numpy().tobytes() for name, tensor in sorted(pairs))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def provide(name, **attributes):
    parent, _, last = name.rpartition(".")
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).update(attributes)
    if parent:
        provide(parent, **{last: module})


def nothing(*_, **__):
    return None


def install_stand_ins():
    """The test's copy of Miles calls this on import, so that Ray's workers have them too."""
    import torch
    from torch.distributed import device_mesh

    runtime = "sglang.multimodal_gen.runtime"
    provide(f"{runtime}.server_args", ServerArgs=ServerArgs)
    provide(f"{runtime}.launch_server", kill_process_tree=lambda pid: psutil.Process(pid).kill())
    provide(f"{runtime}.loader.weight_utils", compute_weights_checksum=checksum)
    provide("sglang.multimodal_gen.configs.pipeline_configs.base", PipelineConfig=object)
    provide("sglang.srt.constants", GPU_MEMORY_TYPE_WEIGHTS="weights")
    provide(
        "sglang.srt.utils", MultiprocessingSerializer=types.SimpleNamespace(serialize=serialize)
    )
    provide("sglang.srt.utils.patch_torch", monkey_patch_torch_reductions=nothing)
    provide("sglang.srt.weight_sync.tensor_bucket", FlattenedTensorBucket=FlattenedTensorBucket)
    provide("wandb", __spec__=importlib.machinery.ModuleSpec("wandb", None))

    # Shared memory takes the place of CUDA IPC.
    torch.multiprocessing.set_sharing_strategy("file_system")
    # Dynamo refuses one function under two of PyTorch's names.
    torch.cuda.set_device = lambda _: None
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.memory_allocated = lambda _: 0
    torch.cuda.memory_reserved = lambda _: 0
    torch.cuda.mem_get_info = lambda _: (0, 0)
    torch.Tensor.cuda = lambda tensor: tensor
    make_mesh = device_mesh.init_device_mesh
    device_mesh.init_device_mesh = lambda _, **layout: make_mesh("cpu", **layout)


class InlineActor:
    instances = {}

    def __init__(self, instance):
        self.instance = self.instances[type(instance).__name__] = instance

    def __getattr__(self, name):
        return types.SimpleNamespace(remote=getattr(self.instance, name))


class InlineActorClass:
    def __init__(self, actor_class):
        self.actor_class = actor_class

    def options(self, **_):
        return self

    def remote(self, *arguments, **keywords):
        return InlineActor(self.actor_class(*arguments, **keywords))


def inline_ray():
    def remote(actor_class=None, **_):
        return InlineActorClass(actor_class) if actor_class else InlineActorClass

    def same(value):
        return value

    context = types.SimpleNamespace(get_node_id=nothing)
    provide("ray", remote=remote, get=same, put=same, kill=nothing, get_gpu_ids=lambda: [0])
    provide("ray", get_runtime_context=lambda: context)
    provide("ray.actor", ActorHandle=InlineActor)
    for module in ("ray.util", "ray._private.services"):
        provide(module, get_node_ip_address=lambda: "127.0.0.1")
    provide(
        "ray.util.placement_group",
        PlacementGroup=object,
        placement_group=lambda *_, **__: types.SimpleNamespace(ready=nothing),
    )
    provide(
        "ray.util.scheduling_strategies",
        PlacementGroupSchedulingStrategy=nothing,
        NodeAffinitySchedulingStrategy=nothing,
    )
    return contextlib.nullcontext()


async def brightness(args, samples, **_):
    """The reward. Miles' parser gives channels, frames, height and width."""
    shape = (3, args.diffusion_output_num_frames, args.diffusion_height, args.diffusion_width)
    assert all(sample.generated_output.shape == shape for sample in samples)
    return [sample.generated_output.mean().item() for sample in samples]


def stop_engine(engine):
    """As Miles' health monitor does. Its router may lack the route that it is told on."""
    assert engine.health_generate(timeout=60)
    with contextlib.suppress(requests.HTTPError):
        engine.shutdown()
    assert engine.process.poll() is not None


def main():
    if sys.argv.pop(1) == "ray":
        from bench.cluster import local_cluster

        cluster = local_cluster(cpus=8, gpus=1)
    else:
        cluster = inline_ray()
        from miles.backends.fsdp_utils.configs import qwen_image

        qwen_image._rebuild_pos_embed_freqs_on_cuda = nothing
    with cluster:
        runpy.run_module("train_diffusion", run_name="__main__")
    if InlineActor.instances:
        stop_engine(InlineActor.instances["SGLangDiffusionEngine"])


if __name__ == "__main__":
    main()
