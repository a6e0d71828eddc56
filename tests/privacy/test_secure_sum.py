"""The protocol alone, between guards that answer with fixed values."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import fedbeat as fb
from fedbeat.federation.privacy import sparse
from fedbeat.federation.privacy.fixed_point import Words
from fedbeat.federation.privacy.options import Withheld
from fedbeat.federation.privacy.party import KEYS, MASKED, SHARES, STEPS, UNMASK, Party
from fedbeat.federation.privacy.simulated import simulated_guards
from fedbeat.federation.privacy.sums import Sums
from fedbeat.federation.privacy.terms import Rules, Terms
from fedbeat.federation.protocol import REFUSAL, Call, TooFewReplies
from fedbeat.sites.keys import Signer, make_keys
from fedbeat.sums import added

CALL = Call("train", "task", 1, 1)


class Sites:
    """A transport. A site in `gone` is silent from the step that it names."""

    def __init__(self, replies, gone=None, **privacy):
        self.replies, self.gone, self.seen = replies, gone or {}, []
        self.terms = Terms(fb.Privacy(secure=True, **privacy), list(replies))
        self.guard_of = simulated_guards(self.terms, Path(), "run")

    def deliver(self, call, visits):
        for name, message in ((each.recipient, each.message) for each in visits):
            if name in self.gone and STEPS.index(call.step) >= STEPS.index(self.gone[name]):
                yield fb.Message(scalars={REFUSAL: "is away."})
                continue
            reply = self.guard_of(name).answer(call, message, lambda *_, n=name: self.replies[n])
            self.seen.append((call.step, name, reply))
            yield reply

    def total(self, call=CALL, names=None):
        like = next(iter(self.replies.values())).tensors
        return Sums(self.terms, self).total(call, fb.Message(), names or list(self.replies), like)

    def sent(self, step, name):
        return [reply for *key, reply in self.seen if key == [step, name]]


def powers(names="abcde"):
    """A total shows exactly who is in it."""
    return {n: fb.Message({"x": torch.tensor([2**at, -(2**at)])}) for at, n in enumerate(names)}


@pytest.mark.parametrize("seed", range(4))
def test_the_total_is_that_of_the_values_whatever_their_type_and_size(seed):
    torch.manual_seed(seed)
    replies = {
        str(name): fb.Message(
            {
                "change": torch.randn(70_001) / 10,
                "single": torch.randn(3, 2) * 100,
                "double": torch.randn(30).double() * 10 ** torch.arange(-9.0, 21).double(),
                "whole": torch.randint(-(10**12), 10**12, (4,)),
                "empty": torch.empty(0, 3),
            }
        )
        for name in range((3, 4, 7, 18)[seed])
    }
    total, counted = Sites(replies).total()
    assert counted == list(replies)
    for name, each in total.items():
        wanted = sum(reply.tensors[name].double() for reply in replies.values()).to(each.dtype)
        rtol, atol = (1e-12, 1e-16) if name in ("double", "whole") else (1e-6, 1e-6)
        torch.testing.assert_close(each, wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("value", [1e9, float("nan"), float("inf")])
def test_a_value_that_could_wrap_the_sum_is_withheld(value):
    replies = {name: fb.Message({"x": torch.ones(1)}) for name in "abc"}
    sites = Sites({**replies, "d": fb.Message({"x": torch.tensor([value])})})
    assert sites.total() == ({"x": torch.tensor([3.0])}, ["a", "b", "c"])
    assert "too large" in sites.sent(MASKED, "d")[0].scalars[REFUSAL]


@pytest.mark.parametrize("step", STEPS)
def test_a_site_may_drop_out_at_any_step_and_only_one_of_its_secrets_is_given_up(step):
    sites = Sites(powers(), gone={"b": step})
    total, counted = sites.total()
    assert ("b" in counted) == (step == UNMASK)
    assert total["x"].tolist() == ([31, -31] if step == UNMASK else [29, -29])
    for name in "acde":
        (reply,) = sites.sent(UNMASK, name)
        assert len(reply.scalars["content"].get("b", "")) == 32 * (step not in (KEYS, SHARES))
        again = fb.Message(scalars={"content": list("acde" if step == UNMASK else "abcde")})
        refused = sites.guard_of(name).answer(replace(CALL, step=UNMASK), again, None)
        assert list(refused.scalars) == [REFUSAL]


@pytest.mark.parametrize("step", STEPS[:-1])
def test_no_share_is_given_for_a_total_of_two(step):
    sites = Sites(powers("abc"), gone={"c": step})
    with pytest.raises(TooFewReplies, match="needs 3 clients, and has 2"):
        sites.total()
    forced = fb.Message(scalars={"content": ["a", "b"]})
    assert REFUSAL in sites.guard_of("a").answer(replace(CALL, step=UNMASK), forced, None).scalars


def test_a_sum_that_is_played_again_has_the_same_sites_or_none():
    assert Sites(powers(), gone={"e": MASKED}).total()[0]["x"][0] == 15
    assert Sites(powers()).total()[0]["x"][0] == 15  # All have restarted, and e is back.
    for step in STEPS[:-1]:
        sites = Sites(powers(), gone={"a": step})
        with pytest.raises(TooFewReplies, match="a had a part in it before"):
            sites.total()
        assert not sites.sent(UNMASK, "b")
    assert Sites(powers(), gone={"a": KEYS}).total(replace(CALL, round=2))[0]["x"][0] == 30


def test_another_draw_of_sites_gives_way_to_the_earlier_one():
    assert Sites(powers()).total(names=list("abc"))[1] == list("abc")
    assert Sites(powers()).total(names=list("ade"))[1] == list("abc")


def test_the_sites_refuse_such_a_sum_themselves():
    class Forgetful(Sites):
        def deliver(self, call, visits):
            for reply in super().deliver(call, visits):
                if call.step == KEYS and "content" in reply.scalars:
                    reply.scalars["content"]["earlier"] = []
                yield reply

    Sites(powers()).total()
    for step in (KEYS, MASKED):
        with pytest.raises(TooFewReplies, match="has been in this sum with other sites"):
            Forgetful(powers(), gone={"a": step}).total()


def test_masked_values_are_uniform_whatever_they_are_and_no_mask_repeats():
    seen = []
    for value in (0.0, 0.0, 1.0):
        values = {"change": torch.full((20_000,), value), "x": torch.full((20_000,), value)}
        sites = Sites(dict.fromkeys("abc", fb.Message(values)))
        sites.total()
        seen += [sites.sent(MASKED, name)[0].tensors for name in "abc"]
    for words in seen:
        content = torch.cat([each.view(torch.uint8) for each in words.values()])
        assert stats.chisquare(content.bincount(minlength=256)).pvalue > 1e-7
    differences = [a["wide"] - b["wide"] for at, a in enumerate(seen) for b in seen[:at]]
    assert all(len(each.unique()) == 20_000 for each in differences)


def test_a_mask_covers_one_message():
    parties = {name: Party(name, Rules("sum", 3, 1), None) for name in "abc"}
    offers = {name: each.keys() for name, each in parties.items()}
    boxes = {name: each.shares(offers) for name, each in parties.items()}
    parties["a"].boxes({name: own["a"] for name, own in boxes.items()})
    with pytest.raises(Withheld, match="has not sealed"):
        parties["b"].boxes({name: own["a"] for name, own in boxes.items()})
    parties["a"].masked(Words.of({"x": torch.ones(1)}))
    with pytest.raises(Withheld, match="out of turn"):
        parties["a"].masked(Words.of({"x": torch.zeros(1)}))


@pytest.mark.parametrize("forged", ["unsigned", "another key", "another sum"])
def test_with_keys_the_coordinator_cannot_stand_in_for_a_site(forged):
    make_keys(Path("keys"), list("abc"), ["localhost"])
    make_keys(Path("own"), list("abc"), ["localhost"])

    def party(name, folder="keys", label="sum"):
        return Party(name, Rules(label, 3, 1), folder and Signer.of(Path(folder, name), "abc"))

    first, second = party("a"), party("b")
    offers = {"a": first.keys(), "b": second.keys(), "c": party("c").keys()}
    assert set(second.shares(offers)) == {"a", "b", "c"}
    changes = {"unsigned": [None], "another key": ["own"], "another sum": ["keys", "other"]}
    with pytest.raises(Withheld, match="site c has not signed"):
        first.shares({**offers, "c": party("c", *changes[forged]).keys()})


@pytest.mark.parametrize("seed", range(5))
def test_dicts_with_different_keys_add_up(seed):
    random = np.random.default_rng(seed)
    words = ["", " ", 'é"\\ ', "=1+1", "long " * 90, *map(str, range(40 * seed))]
    contents = {
        name: {
            "counts": {
                str(w): int(random.integers(1, 9)) for w in random.choice(words, 1 + 20 * seed)
            },
            name: {"array": random.integers(9, size=(2, 3)).tolist(), "half": 0.5},
        }
        for name in "abcd"
    }
    sites = Sites({name: fb.Message(scalars=own) for name, own in contents.items()})
    total = Sums(sites.terms, sites).sparse_total(CALL, fb.Message(), list("abcd"))
    a, b, c, d = contents.values()
    assert total == added(added(a, b), added(c, d))
    assert "long" not in json.dumps([reply.scalars for *_, reply in sites.seen])


def test_a_table_that_is_too_full_gives_no_keys():
    pieces = list(sparse.pieces_of(map(str, range(300))))
    assert sparse.keys_in(sparse.table_of(pieces, 50)) is None
    assert sparse.keys_in(3 * sparse.table_of(pieces, 400)) == sorted(map(str, range(300)))
