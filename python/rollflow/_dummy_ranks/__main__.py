"""One rank. It joins, and then takes the broadcasts that each line of its input describes."""

import json
import os
import queue
import sys
import threading

import torch

from rollflow._payloads import parse_dtype
from rollflow.distributed import _current, _fill, _join


def main() -> None:
    # Some versions of gloo print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders: queue.Queue[str] = queue.Queue(1)

    def listen() -> None:
        for line in sys.stdin:
            orders.put(line)
        # Its owner has ended, perhaps while this rank waits for the trainer.
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    host, port, size, name, backend, seconds, rank, device = json.loads(sys.argv[1])
    try:
        group = _join(host, port, size, name, backend, seconds, rank, device)
        while True:
            print("done", file=replies, flush=True)
            with _current(group.device):
                for dtype, length in json.loads(orders.get()):
                    buffer = torch.empty(length, dtype=parse_dtype(dtype), device=group.device)
                    _fill(buffer, group, seconds)
    except Exception as error:
        print(str(error).partition("\n")[0], file=replies, flush=True)
        os._exit(1)


main()
