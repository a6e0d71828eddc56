"""The protocol alone, between guards that answer with fixed values."""

import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import fedbeat as fb
from fedbeat.data.description.sums import sum_nested
from fedbeat.federation.private.simulated import create_guards
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import AWAY, REFUSAL, Call, TooFewReplies
from fedbeat.privacy import sparse
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.masks import AGREE, MASKED, OFFER, STEPS, Party
from fedbeat.privacy.noise import Bounded
from fedbeat.privacy.options import Withheld
from fedbeat.sites.keys import Signer, make_keys

CALL = Call("train", "task", 1, 1)


class Sites:
    """A transport. A site in `gone` is silent from the step that it names."""

    def __init__(self, replies, gone=None, **privacy):
        self.replies, self.gone, self.seen = replies, gone or {}, []
        self.terms = PrivacyAgreement(fb.Privacy(secure=True, **privacy), list(replies))
        self.restart()
        self.sums = Sums(self.terms, self)

    def restart(self):
        self.guard_of = create_guards(self.terms, Path(), "run")

    def deliver(self, call, visits):
        for name, message in ((each.recipient, each.message) for each in visits):
            if name in self.gone and STEPS.index(call.step) >= STEPS.index(self.gone[name]):
                yield fb.Message(scalars={REFUSAL: AWAY})
                continue
            reply = self.answer(name, call, message)
            self.seen.append((call.step, name, reply))
            yield reply

    def answer(self, name, call, message):
        return self.guard_of(name).answer(call, message, lambda *_: self.replies[name])

    def total(self, call=CALL, names=None):
        like = next(iter(self.replies.values())).tensors
        question = fb.Message({"weights": torch.ones(2, dtype=torch.bfloat16)})
        return self.sums.total(call, question, names or list(self.replies), like)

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
    total = Sites(replies).total()
    for name, each in total.items():
        wanted = sum(reply.tensors[name].double() for reply in replies.values()).to(each.dtype)
        rtol, atol = (1e-12, 1e-16) if name in ("double", "whole") else (1e-6, 1e-6)
        torch.testing.assert_close(each, wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("value", [1e9, float("nan"), float("inf")])
def test_a_value_that_could_wrap_the_sum_is_withheld_and_there_is_no_total(value):
    replies = {name: fb.Message({"x": torch.ones(1)}) for name in "abc"}
    with pytest.raises(TooFewReplies, match=r"Client d .* too large"):
        Sites({**replies, "d": fb.Message({"x": torch.tensor([value])})}).total()


@pytest.mark.parametrize("step", STEPS)
def test_there_is_no_total_without_a_site_and_a_whole_one_once_it_is_back(step):
    sites = Sites(powers(), gone={"b": step})
    with pytest.raises(TooFewReplies, match="Client b is away"):
        sites.total()
    assert bool(sites.sent(MASKED, "a")) == (step == MASKED)
    sites.gone = {}
    assert sites.total()["x"].tolist() == [31, -31]


def test_a_sum_takes_one_round_trip_until_a_restart_calls_for_new_keys():
    sites = Sites(powers())
    for _ in range(3):
        assert sites.total()["x"][0] == 31
    assert [step for step, name, _ in sites.seen if name == "a"] == [OFFER, AGREE, *[MASKED] * 3]
    sites.restart()
    with pytest.raises(TooFewReplies, match="has no keys"):
        sites.total()
    assert sites.total()["x"][0] == 31
    first, second = (reply.scalars["content"]["key"] for reply in sites.sent(OFFER, "a"))
    assert first != second


def test_a_site_drops_its_keys_when_it_connects_again():
    sites = Sites(powers())
    sites.total()
    sites.guard_of("b").enlist("run")
    with pytest.raises(TooFewReplies, match="Client b has no keys"):
        sites.total()


def test_neither_end_takes_part_in_a_sum_of_only_some_sites():
    sites = Sites(powers())
    with pytest.raises(fb.UserError, match="asks 4 of the 5 clients"):
        sites.total(names=list("abcd"))
    assert not sites.seen
    offer, agree, masked = (replace(CALL, step=step) for step in STEPS)
    offers = {name: sites.answer(name, offer, fb.Message()).scalars["content"] for name in "abcd"}
    assert "before its keys" in sites.answer("b", masked, fb.Message()).scalars[REFUSAL]
    reply = sites.answer("a", agree, fb.Message(scalars={"content": offers}))
    assert "lacks one of the run's sites" in reply.scalars[REFUSAL]
    assert not sites.answer("a", masked, fb.Message()).tensors


@pytest.mark.parametrize("change", ["tensors", "scalars", "call"])
def test_masks_cancel_only_if_all_answer_the_same_question(change):
    class Misrouting(Sites):
        def answer(self, name, call, message):
            if (name, call.step) == ("a", MASKED):
                if change == "call":
                    call = replace(call, task="another")
                elif change == "scalars":
                    message = replace(message, scalars={"another": 1})
                else:
                    message = fb.Message({"weights": -message.tensors["weights"]})
            return super().answer(name, call, message)

    with pytest.raises(TooFewReplies, match="masks do not cancel"):
        Misrouting(powers()).total()


def test_masked_values_and_their_partial_sums_are_uniform_and_no_mask_repeats():
    values = {"change": torch.zeros(20_000), "x": torch.ones(20_000)}
    sites = Sites(dict.fromkeys("abc", fb.Message(values)))
    sites.total()
    sites.total()  # The same question, under the same keys.
    sites.sums = Sums(sites.terms, sites)
    sites.total()
    seen = [reply.tensors for step, _, reply in sites.seen if step == MASKED]
    pairs = list(combinations(seen, 2))
    sums = [{name: a[name] + b[name] for name in a} for a, b in pairs]
    for words in [*seen, *sums]:
        content = torch.cat([each.view(torch.uint8) for each in words.values()])
        assert stats.chisquare(content.bincount(minlength=256)).pvalue > 1e-9
    assert all(len((a["wide"] - b["wide"]).unique()) > 20_000 for a, b in pairs)


@pytest.mark.parametrize("forged", ["unsigned", "another key", "another run", "other terms"])
def test_with_keys_the_coordinator_cannot_stand_in_for_a_site(forged):
    make_keys(Path("keys"), list("abc"), ["localhost"])
    make_keys(Path("own"), list("abc"), ["localhost"])

    def party(name, folder="keys", run_id="first", colluding=1):
        terms = PrivacyAgreement(fb.Privacy(secure=True, colluding=colluding), list("abc"))
        return Party(name, terms, run_id, folder and Signer.of(Path(folder, name), "abc"))

    first, second = party("a"), party("b")
    offers = {"a": first.offer(), "b": second.offer(), "c": party("c").offer()}
    second.agree(offers)
    changes = {
        "unsigned": {"folder": None},
        "another key": {"folder": "own"},
        "another run": {"run_id": "second"},
        "other terms": {"colluding": 0},
    }
    with pytest.raises(Withheld, match="site c has not signed"):
        first.agree({**offers, "c": party("c", **changes[forged]).offer()})
    with pytest.raises(Withheld, match="another key than its own"):
        first.agree({**offers, "a": party("a").offer()})


@pytest.mark.parametrize(("count", "colluding"), [(3, 1), (5, 1), (10, 3)])
def test_the_sites_that_do_not_collude_add_the_whole_of_the_noise(count, colluding):
    replies = dict.fromkeys("abcdefghij"[:count], Bounded({"sum": torch.zeros(40_000)}))
    total = Sites(replies, epsilon=3, colluding=colluding).total(replace(CALL, noise=5.0))
    assert total["sum"].var() * (count - colluding) / count == pytest.approx(25, rel=0.05)


@pytest.mark.parametrize(("shares", "is_sent_again"), [(1, True), (3, True), (4, True), (5, False)])
def test_a_stored_reply_is_sent_again_only_if_it_has_enough_noise(shares, is_sent_again):
    """Each of five sites adds a quarter of the variance. Version 0.2 stored it with a third."""
    sites = Sites(dict.fromkeys("abcde", Bounded({"sum": torch.zeros(1)})), epsilon=3)
    question = json.dumps(["train", 1, "task", 9 / shares**0.5, {}])
    for name in "abcde":
        stored = {"sum": torch.tensor([1000.0])}
        sites.guard_of(name).ledger.spend(question, 1, (9, 1), stored, sites.terms.budget, None)
    total = sites.total(replace(CALL, noise=9.0))["sum"]
    assert (total == 5000) == is_sent_again


def test_a_value_that_only_some_sites_have_is_never_summed():
    replies = {name: fb.Message(scalars={"all": {"total": 1}}) for name in "abcd"}
    for name in "abc":
        replies[name].scalars["most"] = {"total": 7}
    assert Sites(replies).sums.common_total(CALL, fb.Message()) == ({"all": {"total": 4}}, {"most"})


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
    total = Sums(sites.terms, sites).sparse_total(CALL, fb.Message())
    assert total == sum_nested(contents.values())
    assert "long" not in json.dumps([reply.scalars for *_, reply in sites.seen])


def test_a_table_that_is_too_full_gives_no_keys():
    chunks = list(sparse.split_into_chunks(map(str, range(300))))
    assert sparse.recover_keys(sparse.build_table(chunks, 50)) is None
    total = 3 * sparse.build_table(chunks, 400) + sparse.build_table(chunks[:1], 400)
    assert sparse.recover_keys(total) == dict.fromkeys(map(str, range(300)), 3) | {"0": 4}


@pytest.mark.parametrize(("num_keys", "trips"), [(0, 1), (100, 2), (3000, 3)])
def test_a_dict_takes_a_trip_for_its_values_and_one_for_its_keys_unless_they_are_many(
    num_keys, trips
):
    counts = dict.fromkeys(map(str, range(num_keys)), 1)
    sites = Sites(dict.fromkeys("abc", fb.Message(scalars=counts)))
    assert sites.sums.sparse_total(CALL, fb.Message()) == dict.fromkeys(counts, 3)
    assert len(sites.sent(MASKED, "a")) == trips
