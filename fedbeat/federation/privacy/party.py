"""A site's part in one secure sum (Bonawitz et al., CCS 2017).

keys    It offers two new public keys: one for boxes, and one for masks.
shares  It splits two secrets, of its own mask and of its mask key, and seals a box for each site.
boxes   It opens the boxes that came. Their senders are the cohort.
masked  It sends its values plus its own mask, plus or minus a mask in common with each other site.
unmask  It gives up one share of each site: of the own mask if that site's values came, and else of
        the mask key. Never both, so values that come late stay hidden.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from cryptography.exceptions import InvalidTag

from fedbeat.federation.privacy import primitives
from fedbeat.federation.privacy.fixed_point import Words
from fedbeat.federation.privacy.options import Withheld
from fedbeat.federation.privacy.primitives import SECRET_BYTES, KeyPair
from fedbeat.federation.privacy.terms import Rules

KEYS, SHARES, BOXES, MASKED, UNMASK = STEPS = "keys", "shares", "boxes", "masked", "unmask"

Offer = Mapping[str, Any]


class Identity(Protocol):
    """A site's lasting key, and the public keys of the others."""

    def sign(self, content: bytes) -> str: ...

    def is_signed_by(self, name: str, content: bytes, signature: str) -> bool: ...


class Party:
    """Takes each step once, in order, so no mask covers two messages. A refusal is its end."""

    def __init__(self, name: str, rules: Rules, identity: Identity | None) -> None:
        self.name, self.rules, self._identity = name, rules, identity
        self._own_mask, self._mask_secret = primitives.new_secret(), primitives.new_secret()
        self._box_key, self._mask_key = KeyPair(primitives.new_secret()), KeyPair(self._mask_secret)
        self._steps, self._held = iter(STEPS), dict[str, bytes]()

    def keys(self) -> Offer:
        self._take(KEYS)
        self._offer = {"box": self._box_key.public, "mask": self._mask_key.public}
        signature = self._identity and self._identity.sign(self._signed(self.name, self._offer))
        return {**self._offer, "signature": signature}

    def shares(self, offers: Mapping[str, Offer]) -> dict[str, str]:
        self._take(SHARES, offers)
        for name, offer in offers.items():
            content, identity = self._signed(name, offer), self._identity
            if name == self.name and content != self._signed(name, self._offer):
                raise Withheld("was sent other keys than its own under its name.")
            if identity and not identity.is_signed_by(name, content, str(offer["signature"])):
                raise Withheld(f"was sent keys that site {name} has not signed.")
        self._offers, holders = offers, self.rules.holders(offers)
        self._agreed = {name: self._box_key.agreed(offer["box"]) for name, offer in offers.items()}
        own, key = (
            primitives.split(secret, self.rules.shares_needed(holders), len(holders))
            for secret in (self._own_mask, self._mask_secret)
        )
        contents = dict(zip(holders, map(bytes.__add__, own, key), strict=True))
        return {
            name: primitives.sealed(agreed, self.name, contents.get(name, b""))
            for name, agreed in self._agreed.items()
        }

    def boxes(self, boxes: Mapping[str, str]) -> None:
        self._take(BOXES, boxes)
        try:
            self._held = {n: primitives.unsealed(self._agreed[n], n, b) for n, b in boxes.items()}
        except (InvalidTag, KeyError, ValueError):
            raise Withheld("was sent a box that its sender has not sealed.") from None

    def masked(self, words: Words) -> Words:
        """In place."""
        self._take(MASKED)
        others = (name for name in self._held if name != self.name)
        pairs = [self._mask_key.pair_mask(self.name, n, self._offers[n]["mask"]) for n in others]
        primitives.apply_masks(words, [(self._own_mask, True), *pairs])
        return words

    def unmask(self, counted: Sequence[str]) -> dict[str, str]:
        self._take(UNMASK, set(counted) & set(self._held))
        return {
            name: (both[:SECRET_BYTES] if name in counted else both[SECRET_BYTES:]).hex()
            for name, both in self._held.items()
        }

    def _take(self, step: str, cohort: Collection[str] | None = None) -> None:
        if next(self._steps, None) != step:
            raise Withheld(f"was asked for the step '{step}' of a secure sum out of turn.")
        if cohort is not None and (len(cohort) < self.rules.quorum or self.name not in cohort):
            raise Withheld(f"joins no sum of fewer than {self.rules.quorum} sites.")

    def _signed(self, name: str, offer: Offer) -> bytes:
        content = json.dumps([self.rules.label, name, offer["box"], offer["mask"]])
        return f"fedbeat secure sum {content}".encode()
