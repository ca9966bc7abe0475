"""An engine's further ranks in a trainer's group, which take each broadcast and drop it.

The first rank's copy is whole, and the engine shards it. PyTorch allows a process one rank of a
group, so each of these is a process.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

STOP_SECONDS = 5


class DummyRanks:
    def __init__(self, join_arguments: Sequence[Sequence[Any]]) -> None:
        """Starts a process for each list of arguments to join with."""
        command = [sys.executable, "-m", __name__]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.processes = [
            # In a new session, it outlives a Ctrl-C that its owner survives.
            subprocess.Popen([*command, json.dumps(arguments)], start_new_session=True, **pipes)
            for arguments in join_arguments
        ]

    def order(self, buffers: Sequence[tuple[str, int]]) -> None:
        """The type and length of each broadcast to come."""
        for process in self.processes:
            print(json.dumps(buffers), file=process.stdin, flush=True)

    def wait(self) -> None:
        """Waits until all have joined, or received what was ordered. `stop` ends the wait."""
        for rank, process in enumerate(self.processes, 1):
            assert process.stdout
            if (reply := process.stdout.readline()) != "done\n":
                raise RuntimeError(f"the engine's rank {rank}: {reply.strip() or 'it has ended'}")

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()
