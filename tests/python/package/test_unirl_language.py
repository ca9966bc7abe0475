"""UniRL's own replay stage and loss, on the language engine's rollouts."""

import shutil

import pytest
import torch
import unirl_support as support
from transformers import AutoTokenizer
from unirl_support import PROMPTS, language_engine, language_params, request, rows_of, trainer

from rollflow.errors import InvalidRequest

pytestmark = support.twins("qwen3")


@pytest.fixture
def chatty(twin, tmp_path):
    """The twin's own template reads only the first turn."""
    folder = shutil.copytree(twin, tmp_path / twin.name)
    turns = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }};{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns + "{{ cue }}")
    return folder


def completions(rows):
    return [row.tolist() for row in rows.segment.tokens.split(rows.segment.lengths.tolist())]


def prompt_ids(rows):
    prompt = rows.conditions["prompt"]
    lengths = prompt.attention_mask.sum(1)
    return [ids[:length].tolist() for ids, length in zip(prompt.input_ids, lengths, strict=True)]


def test_its_replay_agrees_and_its_loss_has_signed_gradients(twin):
    from unirl.algorithms.grpo import GRPO

    pipeline, kind = trainer(twin), support.conditions_class(twin)
    with language_engine(twin) as engine:
        asked = request(language_params(), control={"ar": {"sampling_seed": 0}})
        rows = rows_of(engine.generate(asked))
    with torch.no_grad():
        conditions = kind.from_dict(rows.conditions)
        replayed = pipeline.ar.replay(conditions, segment=rows.segment, temperature=0.8)
    gaps = (replayed - rows.segment.log_probs).abs()
    print(f"drift mean {gaps.mean():.1e}, max {gaps.max():.1e}")
    assert gaps.mean() <= 5e-5
    assert torch.equal(rows.segment.rollout_log_probs, rows.segment.log_probs)
    assert rows.segment.rollout_log_probs.data_ptr() != rows.segment.log_probs.data_ptr()
    assert len(set(map(tuple, completions(rows)))) == 4
    decoded = pipeline.bundle.tokenizer.batch_decode(completions(rows), skip_special_tokens=True)
    assert rows.primitives["text"].texts == decoded
    loss = GRPO(pipeline=pipeline, conditions_cls=kind, sampling_temperature=0.8)
    support.assert_signed_gradients(loss, pipeline.bundle.transformer, rows)


def test_prompts_are_the_chat_templates_or_plain_text(twin, chatty):
    tokenizer = AutoTokenizer.from_pretrained(twin)
    config = {"system_instruction": "Hm.", "chat_template_kwargs": {"cue": "Go"}}
    with language_engine(chatty, **config) as engine:
        for system, control in ("Hm.", None), ("No.", {"ar": {"system_instruction": "No."}}):
            rows = rows_of(engine.generate(request(language_params(), control=control)))
            expected = [f"system:{system};user:{prompt};Go" for prompt in PROMPTS]
            assert tokenizer.batch_decode(prompt_ids(rows)[::2]) == expected
    with language_engine(chatty, chat=False) as engine:
        rows = rows_of(engine.generate(request(language_params())))
        assert prompt_ids(rows)[1::2] == tokenizer(PROMPTS).input_ids


def test_a_sample_keeps_its_turns_and_gets_its_version(twin, chatty):
    with language_engine(chatty) as engine:
        first = engine.generate(request(language_params()))
        engine.set_version(7)
        observed = first.observe(support.Texts(texts=list("wxyz")))
        second = engine.generate(observed.fork(1, sampling_params=language_params()))
    assert [part.output_version for part in second.parts] == [None, 0, None, 7]
    answer = rows_of(first).primitives["text"].texts[3]
    expected = f"user:{PROMPTS[1]};assistant:{answer};tool:z;"
    assert prompt_ids(rows_of(second))[3] == AutoTokenizer.from_pretrained(twin)(expected).input_ids


def test_stops_and_filters_are_honoured_and_the_rest_refused(twin):
    with language_engine(twin, samples_pre_expanded=False) as engine:

        def write(control=None, **fields):
            asked = request(language_params(**fields), control={"ar": control or {}})
            return rows_of(engine.generate(asked))

        rows = write(top_k=1)
        assert len(set(rows.sample_ids)) == 4 and rows.group_ids[::2] == support.GROUPS
        greedy = completions(rows)
        assert greedy[0] == greedy[1] and completions(write(top_p=1e-6)) == greedy
        stop = greedy[0][3]
        stopped = greedy[0][: greedy[0].index(stop) + 1]
        assert completions(write(top_k=1, stop_token_id=stop))[0] == stopped
        assert completions(write({"stop_token_ids": [stop]}, top_k=1))[0] == stopped
        seeded = completions(write({"sampling_seed": 1}))
        assert seeded[0] != seeded[1] and completions(write({"sampling_seed": 1})) == seeded
        with pytest.raises(InvalidRequest, match="ar.regex"):
            write({"regex": "a+"})
