"""A trainer's process, which makes its group and broadcasts as slime, UniRL and SGLang do."""

import contextlib
import multiprocessing
import os
import signal
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch.distributed import distributed_c10d as c10d

TIMEOUT = 120
# Trainers are forked from one process, so that PyTorch is imported once for all of them.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


class Trainer:
    def __init__(self):
        self.pipe, far_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=run_commands, args=(far_end,))
        self.process.start()
        far_end.close()

    def finish(self):
        """Waits for the oldest command, and returns its error or "done"."""
        assert self.pipe.poll(TIMEOUT)
        return self.pipe.recv()

    def host(self, name, size=2):
        """Starts making a group. Returns the fields with which the first engine joins it."""
        self.pipe.send({"name": name, "size": size})
        return {
            "master_address": "127.0.0.1",
            "master_port": self.finish(),
            "rank_offset": 1,
            "world_size": size,
            "group_name": name,
            "backend": "gloo",
        }

    def broadcast(self, name, tensors, *, dies=False):
        bucket = save({f"{index:06}": tensor.clone() for index, tensor in enumerate(tensors)})
        self.pipe.send({"name": name, "bucket": bucket, "dies": dies})

    def wait(self):
        self.process.join(TIMEOUT)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.wait()


@contextlib.contextmanager
def training():
    trainer = Trainer()
    try:
        yield trainer
    finally:
        trainer.kill()
        trainer.pipe.close()


def described(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def make_group(name, size, pipe):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pipe.send(port)
    timeout = timedelta(seconds=TIMEOUT)
    store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store = dist.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(size, 0, [], "gloo", store, name, timeout=timeout)
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def run_commands(pipe):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    groups = {}
    while command := pipe.recv():
        name = command["name"]
        try:
            if "bucket" not in command:
                if name in groups:
                    dist.destroy_process_group(groups.pop(name))
                groups[name] = make_group(name, command["size"], pipe)
            else:
                tensors = [tensor for _, tensor in sorted(load(command["bucket"]).items())]
                sends = [dist.broadcast(x, 0, groups[name], async_op=True) for x in tensors]
                for send in sends:
                    send.wait()
                if command["dies"]:
                    os.kill(os.getpid(), signal.SIGKILL)
        except RuntimeError as error:
            pipe.send(repr(error))
        else:
            pipe.send("done")
