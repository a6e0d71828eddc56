"""Categories, codes and classes that one client writes in its own way."""

import re
from collections.abc import Collection, Mapping
from typing import Literal
from unicodedata import normalize

from fedbeat.data.inputs.tabular import NO, YES
from fedbeat.data.source import natural_order
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mismatches import Mismatch
from fedbeat.listing import format_list

Counts = Mapping[str, int]
Kind = Literal["number", "category", "label"]

# A code is missed where at least so many rows would be expected to have it.
MIN_EXPECTED = 5
# The most that the shares of shifted codes may differ by, in total variation.
MAX_SHARE_DISTANCE = 0.4
# By how much chance may make the shares agree better without the shift.
CHANCE_DISTANCE = 0.15
# Longer lists of categories that no other client has are names, as of wards or towns.
MAX_RECODED = 10
INTEGER = re.compile(r"-?\d{1,9}")
AFFIRMATIVE = {*YES, "positive", "pos", "present"}
NEGATIVE = {*NO, "negative", "neg", "absent"}


def find_other_codes(
    client: str, name: str, kind: Kind, own: Counts, total: Counts, num_clients: int
) -> Mismatch | None:
    """Compare a client's codes with all clients'. Of two sides that differ, the smaller is named.

    Args:
        own: The client's counts, with those of any clients that are known to have the same codes.
    """
    others = {code: count - own.get(code, 0) for code, count in total.items()}
    others = {code: count for code, count in others.items() if count > 0}
    lacked = sorted(others.keys() - own.keys(), key=lambda code: (-others[code], code))
    if not (own and lacked):
        return None
    subject = f"The {'label' if kind == 'label' else 'column'} '{name}' at client {client}"
    if kind != "number" and (spellings := guess_spellings(own, lacked)):
        ours = {code: total.get(code, own[code]) for code in spellings}
        if not _is_smaller(ours, {code: total[code] for code in spellings.values()}):
            return None
        usual = show_codes(spellings.values())
        finding = f"{subject} has {show_codes(spellings)} for the others' {usual}."
        if kind == "label" and not own.keys() & others.keys():
            finding += " So they share no class."
        return Mismatch(client, name, finding, ColumnMapping(values=spellings))
    if not _is_smaller(own, others):
        return None
    if shift := _find_shift(own, others):
        low, high = min(map(int, own)), max(map(int, own))
        usual = f"{low + shift} to {high + shift}"
        finding = f"{subject} has the codes {low} to {high}, and the others {usual}."
        values = {code: str(int(code) + shift) for code in sorted(own, key=natural_order)}
        remedy = ColumnMapping(shift=shift) if kind == "number" else ColumnMapping(values=values)
        return Mismatch(client, name, finding, remedy)
    if others.keys() & own.keys() or not 2 <= len(own) <= MAX_RECODED:
        return None
    own_codes, other_codes = (sorted(codes, key=natural_order) for codes in (own, others))
    shared = "class" if kind == "label" else "value"
    finding = (
        f"{subject} shares no {shared} with the others: it has {show_codes(own_codes)}, and they "
        f"{show_codes(other_codes)}."
    )
    # Two clients may each have wards of their own. More would hardly agree on all but one's.
    is_recoded = num_clients > 2 or kind == "label" or are_integers(own) != are_integers(others)
    if kind == "number" or len(own) != len(others) or not is_recoded:
        return Mismatch(client, name, finding, stops=False)
    finding += f" If they mean the same, say which is which: `values: {{{own_codes[0]}: ...}}`."
    return Mismatch(client, name, finding, ColumnMapping(accept=True))


def guess_spellings(own: Collection[str], candidates: Collection[str]) -> dict[str, str]:
    """Return, for those of the `own` names that have one, the first candidate that means the same.

    Other case and spacing count for any name. Yes and no in other words, and short forms such as
    F for female, count only if they explain all names.
    """
    names = sorted(own, key=natural_order)
    by_key = {_spelling_key(name): name for name in reversed(list(candidates))}
    keys = {name: _spelling_key(name) for name in names}
    same = {name: by_key[key] for name, key in keys.items() if key in by_key}
    for are_synonyms in (_is_short_form, _is_same_answer) if len(names) <= MAX_RECODED else ():
        guesses = {}
        for name, key in keys.items():
            fitting = (other for other in candidates if are_synonyms(key, _spelling_key(other)))
            if (guess := same.get(name) or next(fitting, None)) is not None:
                guesses[name] = guess
        is_enough = len(names) > 1 or (are_synonyms is _is_same_answer and len(candidates) == 2)
        if is_enough and len(set(guesses.values())) == len(names) and _are_words(guesses, same):
            return guesses
    return same


def _are_words(guesses: Mapping[str, str], same: Mapping[str, str]) -> bool:
    """Return False for one lone letter or digit, which could stand for anything."""
    return len(guesses) > 1 or all(len(name) > 1 or name in same for name in guesses)


def _spelling_key(name: str) -> str:
    key = normalize("NFKD", name).casefold().rstrip(".")
    key = re.sub(r"[\s_\u0300-\u036f]|(?<=[a-z])-(?=\w)", "", key)
    return str(int(key)) if INTEGER.fullmatch(key) else key


def _is_short_form(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return shorter.isalpha() and longer.isalpha() and longer.startswith(shorter)


def _is_same_answer(first: str, second: str) -> bool:
    return any({first, second} <= words for words in (AFFIRMATIVE, NEGATIVE))


def _find_shift(own: Counts, others: Counts) -> int:
    """Return 1 or -1 if adding it gives the others' codes, and each side misses one, else 0."""
    if len(own) < 2 or not (are_integers(own) and are_integers(others)):
        return 0
    ours, theirs = _shares(own), _shares(others)
    shift = min(theirs) - min(ours)
    if abs(shift) != 1 or max(theirs) - max(ours) != shift:
        return 0
    only_ours, only_theirs = (min(ours), max(theirs)) if shift > 0 else (max(ours), min(theirs))
    expected = ours[only_ours] * sum(others.values()), theirs[only_theirs] * sum(own.values())
    shifted_overlap, overlap = (
        sum(min(share, theirs.get(code + step, 0)) for code, share in ours.items())
        for step in (shift, 0)
    )
    # Where each side merely leaves one end of a scale unused, the shares agree as they are.
    fits = shifted_overlap >= max(overlap - CHANCE_DISTANCE, 1 - MAX_SHARE_DISTANCE)
    return shift if fits and min(expected) >= MIN_EXPECTED else 0


def _shares(counts: Counts) -> dict[int, float]:
    size = sum(counts.values())
    return {int(code): count / size for code, count in counts.items()}


def _is_smaller(own: Counts, others: Counts) -> bool:
    """Return whether this side has fewer rows. A tie goes by the names, alike on both sides."""

    def weight(counts: Counts) -> tuple[int, list[tuple[bool, int, str]]]:
        return sum(counts.values()), sorted(map(natural_order, counts))

    return weight(own) < weight(others)


def are_integers(codes: Collection[str]) -> bool:
    return all(map(INTEGER.fullmatch, codes))


def show_codes(codes: Collection[str]) -> str:
    return format_list(codes, repr)
