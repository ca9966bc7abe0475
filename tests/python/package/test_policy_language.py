"""`Policy` on language models."""

import pytest
import torch
from conftest import SMOL
from test_policy import adapted, gradient, move
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollflow
from rollflow.errors import InvalidRequest, Mismatch
from rollflow.torch import Policy

QWEN3 = pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
FIELDS = {"input_ids": [[5, 9, 9, 31], [7, 300]], "samples_per_prompt": 2, "seed": 0}


def one_by_one(model, group, temperature, allowed=slice(None)):
    """transformers' log-probabilities of each completion alone."""
    rows = []
    for tokens, length, index in zip(group.tokens, group.lengths, group.prompt_index, strict=True):
        prompt = torch.tensor(group.request["input_ids"][index])
        logits = model(torch.cat([prompt, tokens[:length]])[None]).logits[0, len(prompt) - 1 : -1]
        logits = logits / temperature
        scored = logits[range(length), tokens[:length]] - logits[:, allowed].logsumexp(1)
        rows.append(torch.nn.functional.pad(scored, (0, len(tokens) - length)))
    return torch.stack(rows)


def test_a_bf16_trainer_of_smollm2_has_a_ratio_of_one(smol_folder):
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.bfloat16)
    prompts = ["Name a colour.", "What is 2 + 2?"]
    with rollflow.Engine(smol_folder, tensors="torch", served_model_name=SMOL) as engine:
        group = engine.rollout(prompts, chat=True, max_new_tokens=12, seed=0)
    policy = Policy(model)
    ratios = torch.exp(policy.log_probs(group[[1, 0]]) - group.log_probs[[1, 0]])
    print(f"the trainer's own error: {policy.error:.1e}")
    assert ratios.requires_grad and (ratios == 1).all()


@QWEN3
def test_it_follows_the_weights_with_and_without_an_engine(twin):
    base = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    model = adapted(base, target_modules=["q_proj", "v_proj"])
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(model)
        policies = [Policy(model, engine), Policy(model)]
        stops = list(range(0, 400, 6))
        group = engine.rollout(**FIELDS, max_new_tokens=8, temperature=0.7, stop_token_ids=stops)
        assert len(set(group.lengths.tolist())) > 1
        assert torch.equal(policies[0].log_probs(group, [1, 2]), group.log_probs[:, 1:3])
        engine.sleep()
        move(model)
        for policy in policies:
            found, expected = policy.log_probs(group), one_by_one(model, group, 0.7)
            assert (found - expected).abs().max() <= 1e-5 < (found - group.log_probs).abs().max()
            gradients = (gradient(model, scores.sum()) for scores in (found, expected))
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with model.disable_adapter():
        gap = one_by_one(model, group, 0.7) - expected
    kl = policies[1].score(group, reference=True).kl
    torch.testing.assert_close(kl, gap.exp() - gap - 1, rtol=1e-3, atol=1e-6)


@QWEN3
def test_penalties_biases_and_bans_are_the_engines_and_other_weights_are_refused(twin):
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    fields = FIELDS | {"max_new_tokens": 12, "min_new_tokens": 5, "stop_token_ids": [*range(50)]}
    fields |= {"repetition_penalty": 1.5, "frequency_penalty": -0.5, "presence_penalty": -1}
    fields |= {"logit_bias": {"300": 3, "99": 2}, "suppress_tokens": [*range(100, 200)]}
    fields |= {"begin_suppress_tokens": [*range(200, 299)]}
    policy = Policy(model)
    with rollflow.Engine(twin, tensors="torch") as engine:
        for more in ({}, {"penalize_prompt": False}, {"temperature": 0}):
            group = engine.rollout(**fields | more)
            assert torch.equal(policy.log_probs(group), group.log_probs) and policy.error < 1e-5
    with pytest.raises(Mismatch, match="base weights"):
        Policy(move(model, 0.1).bfloat16()).log_probs(group)


@QWEN3
def test_under_a_grammar_it_scores_among_the_allowed_tokens(twin):
    base = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    model = adapted(base, target_modules=["q_proj", "v_proj"])
    digits = AutoTokenizer.from_pretrained(twin).convert_tokens_to_ids(list("0123456789"))
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(model)
        policy = Policy(model, engine)
        group = engine.rollout(**FIELDS, regex="[0-9]{6}", max_new_tokens=5)
        engine.sleep()
        assert torch.equal(policy.log_probs(group), group.log_probs) and policy.error < 1e-5
        move(model)
        found = policy.log_probs(group[[2, 0]])
    expected = one_by_one(model, group[[2, 0]], 1, digits)
    assert (found - expected).abs().max() <= 1e-5 < (found - group.log_probs[[2, 0]]).abs().max()
    gradients = (gradient(model, scores.sum()) for scores in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with pytest.raises(InvalidRequest, match="Give Policy the engine"):
        Policy(model).log_probs(group)
