"""A language model's request in UniRL's terms, on plain values."""

from dataclasses import dataclass
from typing import Any

from rollflow.errors import InvalidRequest
from rollflow.unirl import _inputs, _seeds

Conversation = list[dict[str, str]]
PARAMS = (
    *("samples_per_prompt", "temperature", "max_new_tokens"),
    *("top_p", "top_k", "stop_token_id", "seed"),
)
# Log-probabilities always come back, and UniRL itself turns a base into a `sampling_seed`.
CONTROLS = (
    *("stop", "stop_token_ids", "skip_special_tokens", "system_instruction", "sampling_seed"),
    *("return_logprob", "sampling_seed_base"),
)


@dataclass(frozen=True)
class Prompting:
    chat: bool
    system_instruction: str | None
    chat_template_kwargs: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`params` is UniRL's `ARSamplingParams`, and `control` the request's `ar` dictionary."""

    params: Any
    control: dict[str, Any]
    conversations: list[Conversation]
    sample_ids: list[str]


def request(prompting: Prompting, job: Job) -> dict[str, Any]:
    params = job.params
    control = job.control
    chats = job.conversations
    _inputs.check_supported(_inputs.changed_fields(params), PARAMS, "sampling")
    _inputs.check_supported(control, CONTROLS, "ar")
    _inputs.check_rows(len(job.sample_ids), prompts=chats)
    size = _inputs.group_size(len(chats), lambda one, other: chats[one] == chats[other])
    system = control.get("system_instruction") or prompting.system_instruction
    stop_ids = [] if params.stop_token_id is None else [params.stop_token_id]
    if (seed := control.get("sampling_seed")) is None:
        seed = params.seed
    return {
        **prompts(prompting, system, chats[::size]),
        "samples_per_prompt": size,
        "seeds": None if seed is None else [_seeds.keyed_seed(seed, key) for key in job.sample_ids],
        "max_new_tokens": params.max_new_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "stop": control.get("stop"),
        "stop_token_ids": [*stop_ids, *(control.get("stop_token_ids") or ())],
        "skip_special_tokens": control.get("skip_special_tokens"),
    }


def prompts(
    prompting: Prompting, system: str | None, conversations: list[Conversation]
) -> dict[str, Any]:
    if not prompting.chat:
        if system or prompting.chat_template_kwargs or any(len(chat) > 1 for chat in conversations):
            raise InvalidRequest(
                "with `chat: false` there can be no system_instruction, chat_template_kwargs "
                "or second turn"
            )
        return {"prompts": [turns[0]["content"] for turns in conversations]}

    def with_system_prompt(turns: Conversation) -> Conversation:
        if not system or any(turn["role"] == "system" for turn in turns):
            return turns
        return [{"role": "system", "content": system}, *turns]

    return {
        "messages": [with_system_prompt(turns) for turns in conversations],
        "chat_template_kwargs": prompting.chat_template_kwargs,
    }
