"""A trainer's process, which makes its group as slime, UniRL and SGLang do.

Run as a script, it obeys lines of JSON. Imported, it is the tests' handle on one.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed import distributed_c10d as c10d

PATIENCE = 120


class Trainer:
    def __init__(self, process, reader, folder):
        self.process, self.reader, self.folder, self.files = process, reader, folder, 0

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def finish(self):
        """Waits for the oldest order, and returns its error or "done"."""
        return self.reader.submit(self.process.stdout.readline).result(PATIENCE).strip()

    def host(self, name, size=2):
        """Starts making a group. Returns the fields with which the first engine joins it."""
        self.order(name=name, size=size)
        return {
            "master_address": "127.0.0.1",
            "master_port": int(self.finish()),
            "rank_offset": 1,
            "world_size": size,
            "group_name": name,
            "backend": "gloo",
        }

    def broadcast(self, name, tensors, *, dies=False):
        self.files += 1
        path = self.folder / f"bucket-{self.files}.safetensors"
        save_file({f"{at:06}": tensor.clone() for at, tensor in enumerate(tensors)}, path)
        self.order(name=name, path=str(path), dies=dies)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)


@contextlib.contextmanager
def training(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen([sys.executable, __file__], **pipes) as process,
    ):
        try:
            yield Trainer(process, reader, folder)
        finally:
            process.kill()


def described(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(own.dtype).removeprefix("torch.") for own in tensors.values()],
        "shapes": [list(own.shape) for own in tensors.values()],
    }


def make_group(name, size, replies):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    print(port, file=replies, flush=True)
    timeout = timedelta(seconds=PATIENCE)
    store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store = dist.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(size, 0, [], "gloo", store, name, timeout=timeout)
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def main():
    # Some versions of gloo print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    groups = {}
    for order in map(json.loads, sys.stdin):
        name, outcome = order["name"], "done"
        try:
            if "path" not in order:
                if name in groups:
                    dist.destroy_process_group(groups.pop(name))
                groups[name] = make_group(name, order["size"], replies)
            else:
                tensors = [own for _, own in sorted(load_file(order["path"]).items())]
                sends = [dist.broadcast(own, 0, groups[name], async_op=True) for own in tensors]
                for send in sends:
                    send.wait()
                if order["dies"]:
                    os.kill(os.getpid(), 9)
        except RuntimeError as error:
            outcome = repr(error)
        print(outcome, file=replies, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
