"""Runs Flow-GRPO's `train_sd3.py` for a few epochs, with one line added.

The arguments are the checkout, the model, a folder for the run, and the names to import from
rollflow. What the script would send to wandb goes to `log.jsonl` in that folder.
"""

import contextlib
import itertools
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

EPOCHS = 2
BATCHES = 2
ENTRY = 'if __name__ == "__main__":'


class Finished(Exception):
    """The script's loop has no end, so the reward ends it."""


def brightness_reward(device, weights):
    calls = itertools.count()

    def reward(images, prompts, metadata, only_strict):
        if next(calls) == EPOCHS * BATCHES:
            raise Finished
        return {"avg": images.mean((1, 2, 3)).numpy()}, {}

    return reward


def offline_wandb(path):
    @torch.no_grad()
    def log(values, step):
        if "clipfrac" in values:
            with path.open("a") as file:
                print(json.dumps({name: float(value) for name, value in values.items()}), file=file)

    wandb = ModuleType("wandb")
    vars(wandb).update(log=log, init=lambda **_: None, Image=lambda *_, **__: None)
    return wandb


def with_real_copies(ema_class):
    class Ema(ema_class):
        def copy_ema_to(self, parameters, store_temp):
            # Flow-GRPO saves the policy with `.cpu()`, which copies only from a GPU.
            saved = [parameter.detach().clone() for parameter in parameters]
            super().copy_ema_to(parameters, store_temp)
            self.temp_stored_parameters = saved

    return Ema


def configure(model, folder):
    from config.base import get_config

    config = get_config()
    config.update(mixed_precision="bf16", resolution=64, prompt_fn="general_ocr")
    config.update(dataset=str(folder), logdir=str(folder), eval_freq=1)
    config.pretrained.model = model
    config.sample.update(num_steps=4, eval_num_steps=2, num_batches_per_epoch=BATCHES)
    config.sample.update(train_batch_size=2, num_image_per_prompt=2)
    # An update for each batch, so each epoch's second batch is off policy.
    config.train.update(batch_size=2, gradient_accumulation_steps=1, timestep_fraction=0.99)
    config.train.update(beta=0.04, ema=True)
    return config


def main(checkout, model, folder, names):
    # These look for a real wandb when they are imported.
    import accelerate  # noqa: F401
    import diffusers  # noqa: F401

    sys.path.insert(0, checkout)
    sys.modules["wandb"] = offline_wandb(Path(folder, "log.jsonl"))
    source = Path(checkout, "scripts/train_sd3.py").read_text()
    assert source.count(ENTRY) == 1
    source = source.replace(ENTRY, f"from rollflow.flow_grpo import {names}\n{ENTRY}")
    script = sys.modules["train_sd3"] = ModuleType("train_sd3")
    exec(compile(source, "train_sd3.py", "exec"), vars(script))
    script.FLAGS = SimpleNamespace(config=configure(model, folder))
    script.flow_grpo.rewards.multi_score = brightness_reward
    script.EMAModuleWrapper = with_real_copies(script.EMAModuleWrapper)
    with contextlib.suppress(Finished):
        script.main(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
