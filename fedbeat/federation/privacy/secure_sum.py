"""The coordinator's part in one secure sum. `party` has the steps."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.privacy import primitives
from fedbeat.federation.privacy.fixed_point import Words
from fedbeat.federation.privacy.party import BOXES, KEYS, MASKED, SHARES, UNMASK
from fedbeat.federation.privacy.primitives import KeyPair
from fedbeat.federation.privacy.terms import Rules

# Sends one step's messages, and yields the sound replies. These have the tensors of the last.
Ask = Callable[[str, Mapping[str, Message], Tensors], Iterator[tuple[str, Message]]]


class NoSum(Exception):
    """Too many sites are missing. Nothing has been revealed."""


def secure_sum(
    ask: Ask, rules: Rules, names: Sequence[str], question: Message, like: Tensors
) -> tuple[Tensors, list[str]]:
    """The total of the sites' answers to the question, and whose answers are in it."""

    def step(name: str, sent: Mapping[str, Any]) -> dict[str, Any]:
        messages = {site: Message(scalars={"content": each}) for site, each in sent.items()}
        return {site: reply.scalars.get("content") for site, reply in ask(name, messages, {})}

    offers = step(KEYS, dict.fromkeys(names))
    recalled = {name for each in offers.values() for name in each["earlier"]}
    offers |= step(KEYS, dict.fromkeys(sorted(recalled - set(names))))
    earlier = _earlier_cohort({name: each["earlier"] for name, each in offers.items()})
    require_cohort = partial(_require_cohort, rules.quorum, earlier)

    keys = {name: each["keys"] for name, each in offers.items() if name in (earlier or names)}
    require_cohort(keys)
    boxes = step(SHARES, dict.fromkeys(keys, keys))
    require_cohort(boxes)
    ready = step(
        BOXES, {name: {sender: own[name] for sender, own in boxes.items()} for name in boxes}
    )
    require_cohort(ready)

    total, counted = Words.zeros(like), []
    for name, reply in ask(MASKED, dict.fromkeys(ready, question), vars(total)):
        total.add(reply.tensors)
        counted.append(name)
    require_cohort(counted)

    shares = step(UNMASK, dict.fromkeys(counted, counted))
    holders = rules.holders(keys)
    numbered = [(number, shares[n]) for number, n in enumerate(holders, 1) if n in shares]
    if len(numbered) < (needed := rules.shares_needed(holders)):
        raise NoSum(f"Unmasking needs the shares of {needed} clients, and has {len(numbered)}.")
    masks = []
    for name in boxes:
        secret = primitives.combined(
            [(n, bytes.fromhex(own[name])) for n, own in numbered[:needed]]
        )
        if name in counted:
            masks.append((secret, False))
        else:  # The masks that it would have added cancel those of the others.
            key = KeyPair(secret)
            masks += [key.pair_mask(name, other, keys[other]["mask"]) for other in counted]
    primitives.apply_masks(total, masks)
    return total.decoded(like), counted


def _earlier_cohort(recalled: Mapping[str, list[str]]) -> list[str]:
    """The sites that this sum had when it was played before, if it was. None of them disagrees."""
    cohorts = filter(None, recalled.values())
    return max(cohorts, key=lambda own: all(recalled.get(n) in (own, []) for n in own), default=[])


def _require_cohort(quorum: int, earlier: Collection[str], cohort: Collection[str]) -> None:
    if missing := [name for name in earlier if name not in cohort]:
        raise NoSum(
            f"This sum is played again, and {', '.join(missing)} had a part in it before. A second "
            "total without that part would give it away."
        )
    if len(cohort) < quorum:
        raise NoSum(f"A secure sum needs {quorum} clients, and has {len(cohort)}.")
