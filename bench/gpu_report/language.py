"""A language model of Qwen3-4B's width beside transformers', for accuracy and for speed."""

import torch
import transformers
from torch import Tensor

from bench.gpu_report import checkpoints
from bench.gpu_report.context import StageContext


def compare(ctx: StageContext) -> None:
    folder, request = checkpoints.language_model(ctx), checkpoints.language_request(ctx)
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}")
    with checkpoints.start(folder, disable_radix_cache=True) as engine:
        group = engine.rollout(**request)
        ours = ctx.best_time(lambda: engine.rollout(**request))

    transformers.logging.disable_progress_bar()
    prompt = torch.tensor(request["input_ids"], device=ctx.device)
    tokens = group.tokens.long().to(ctx.device)
    sequences = torch.cat([prompt.expand(len(tokens), -1), tokens[:, :-1]], 1)

    def scores(model: torch.nn.Module) -> Tensor:
        logits: Tensor = model(sequences, logits_to_keep=tokens.shape[1]).logits
        return logits.float().log_softmax(2).gather(2, tokens[:, :, None])[:, :, 0]

    # By default transformers asks the Hub for kernels, and the host may have no network.
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact, peer = (
        load(folder, dtype=dtype, use_kernels=False).to(ctx.device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ctx.accuracy("log-probabilities", group.log_probs, scores(peer), scores(exact))
    count, samples = request["max_new_tokens"], request["samples_per_prompt"]
    fields = {"min_new_tokens": count, "max_new_tokens": count, "num_return_sequences": samples}
    seconds = ctx.best_time(lambda: peer.generate(prompt, do_sample=True, top_k=0, **fields))
    ctx.speed(f"{samples} completions of {count} tokens", ours, seconds)
