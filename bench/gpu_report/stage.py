"""One stage of the report: python -m bench.gpu_report.stage NAME WORK real|rehearsal"""

import sys
import warnings
from pathlib import Path
from typing import Any


def main(name: str, work: str, mode: str) -> None:
    # diffusers imports these if the host has them, and they may not suit the packed versions.
    hidden: Any = dict.fromkeys(("accelerate", "peft"))
    sys.modules.update(hidden)
    if mode == "rehearsal":
        # The emulator is too little of a driver for PyTorch.
        warnings.filterwarnings("ignore", "CUDA initialization")
    import torch

    from bench.gpu_report import families, language, promises
    from bench.gpu_report.context import StageContext

    # The f32 results stand for the truth.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    ctx = StageContext(Path(work), is_rehearsal=mode == "rehearsal")
    others = {
        "language": language.compare,
        "exactness": promises.exactness,
        "sleep": promises.sleep,
        "ipc": promises.ipc,
        "nccl": promises.nccl,
    }
    torch.manual_seed(0)
    with torch.no_grad():
        others[name](ctx) if name in others else families.compare(ctx, name)
    sys.exit(1 if ctx.misses else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
