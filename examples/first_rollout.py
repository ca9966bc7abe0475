"""A round of a trainer's calls on the demo model: sync, roll out, replay, sleep and wake."""

from pathlib import Path

from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model

import rollflow

denoiser = SD3Transformer2DModel.from_pretrained(
    Path(__file__).parents[1] / "assets/demo/transformer"
)
peft_model = get_peft_model(denoiser, LoraConfig(target_modules=["to_q", "to_v"]))

with rollflow.Engine("demo", enable_lora=True) as engine:
    group = engine.rollout(["a red circle"], samples_per_prompt=8, sde={"rule": "flow"}, seed=0)
    print(group.latents.shape, group.log_probs.shape, group.images()[0].size)
    engine.sync_lora(peft_model)
    print("drift:", engine.replay(group).drift.max)
    engine.sleep()
    engine.wake()
