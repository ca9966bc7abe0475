"""Lets verl-omni run on a CPU without vLLM. verl imports this in every Ray process."""

import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
import types
from unittest import mock

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

# These are imported, but nothing of theirs is used.
STUBBED = ("vllm", "vllm_omni", "datasets", "transfer_queue")
# verl's patches of vLLM, and of a vision-language model in an older transformers than ours.
STUBBED += ("verl.utils.vllm", "verl.models.transformers.qwen2_vl")
# If this imports, verl-omni writes a patch for it into site-packages.
MUST_FAIL = "vllm.model_executor.layers.fused_moe.layer"


class Stub(types.ModuleType):
    """Each name in it is an empty class."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, Anything(name, (), {"__init__": lambda *_, **__: None}))
        return vars(self)[name]


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(name=name)


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{stub}.") for stub in STUBBED) and name != MUST_FAIL:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass

    def find_distributions(self, context):
        return [Vllm()] if context.name == "vllm" else []


class Vllm(importlib.metadata.Distribution):
    def read_text(self, filename):
        return "Name: vllm\nVersion: 0.27.0\n"

    def locate_file(self, path):
        return path


class Device:
    """torch.cpu, with the calls that only a GPU has."""

    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *_: 0)

    def mem_get_info(self, *_):
        return 1, 1


class Cpu(PlatformCUDA):
    device_name = "cpu"

    @property
    def device_module(self):
        return Device()

    def current_device(self):
        return "cpu"

    def is_ipc_supported(self):
        return False

    def set_allocator_settings(self, settings):
        pass


sys.meta_path.insert(0, Stubs())
set_platform(Cpu())
