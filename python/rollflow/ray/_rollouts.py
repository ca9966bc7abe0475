"""Dealing a request's prompts to the engines, and dealing again those that were lost."""

from collections.abc import Sequence

from rollflow.errors import RollflowError, Unavailable
from rollflow.ray._ledger import Order
from rollflow.ray._roster import LOST, Member, Roster, named, send
from rollflow.ray._scatter import Part, Request, shares

# A request that is itself what ends its engines must not go on to end them all.
MOST_TRIES = 3


def run(roster: Roster, request: Request) -> list[Part]:
    parts: list[Part] = []
    left: Sequence[int] = range(request.prompts)
    for _ in range(MOST_TRIES):
        members = roster.admit()
        dealt = zip(members, shares(left, [own.site.ranks for own in members]), strict=True)
        parts += attempt(roster, request, {member: own for member, own in dealt if own})
        done = {prompt for prompts, _ in parts for prompt in prompts}
        if not (left := [prompt for prompt in left if prompt not in done]):
            return parts
    raise Unavailable(f"prompt {left[0]} lost {MOST_TRIES} engines in turn: {roster.absences()}")


def attempt(roster: Roster, request: Request, work: dict[Member, Sequence[int]]) -> list[Part]:
    orders: dict[Member, Order] = {own: ("rollout", *request.part(at)) for own, at in work.items()}
    parts: list[Part] = []
    try:
        for member, outcome in roster.ask(orders):
            prompts = work.pop(member)
            if not isinstance(outcome, RollflowError):
                parts.append((prompts, outcome))
                member.losses = 0
            elif not isinstance(outcome, LOST):
                raise named(member, outcome, of=f", with prompts {prompts[0]} to {prompts[-1]}")
    finally:
        # After an error or an interrupt, the others' work is of no use.
        for member in (own for own in work if own.is_serving):
            send(member, ("post", "/abort_request", {"rid": request.fields["id"]}))
    return parts
