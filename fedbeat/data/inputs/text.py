"""Cleaning texts and turning them into token ids."""

import html
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import numpy as np
import Stemmer
import torch

from fedbeat.data.inputs.batches import Tokens
from fedbeat.data.inputs.tabular import Records
from fedbeat.encoders.tokenizer import PretrainedTokenizer, pretrained_tokenizer
from fedbeat.errors import require_at_least

UNKNOWN = 1
FIRST_WORD = 2  # After padding and the unknown word.
NGRAM_IDS = 2**19
# From here on, Unicode has the scripts that are written without spaces, such as Chinese.
WITHOUT_SPACES = "\u2e80"

# Some copies of Sentiment140 have URL and USER in place of links and mentions.
LINK = re.compile(r"(?:https?://|www\.)\S+|\bURL\b")
# Ends each cell of the other columns, which stand before a row's text. No real text holds it.
CELL_END = "\ufdd0"
NUMERAL = re.compile(r"-?\d+(\.\d+)?(e[+-]\d+)?(?= |$)")
DAY, HOUR = re.compile(r"\d{4}-\d\d-\d\d"), re.compile(r"\d\d:\d\d")
NEGATIONS = frozenset(
    {"no", "not", "nor", "never", "none", "nothing", "nobody", "noone", "nowhere", "neither"}
    | {"cannot", "cant", "couldnt", "hasnt", "without"}
)


class Patterns(NamedTuple):
    """The regular expressions that split a text."""

    mention: re.Pattern[str]
    hashtag: re.Pattern[str]
    word: re.Pattern[str]
    word_or_symbol: re.Pattern[str]


@cache
def text_patterns(joins_marks: bool) -> Patterns:
    """Return the patterns. With `joins_marks`, a word goes on over accents and vowel signs."""
    letters = rf"\w[\w{_combining_marks()}]*" if joins_marks else r"\w+"
    word = f"{letters}(?:'{letters})*"
    mention, hashtag = rf"(?<!\w)@{letters}|\bUSER\b", rf"(?<!\w)#{letters}"
    return Patterns(*map(re.compile, (mention, hashtag, word, rf"{word}|\.\.|[^\w\s]")))


@dataclass(frozen=True)
class Text:
    """How texts become tokens. All are lower-cased; each other step can be switched.

    Args:
        remove_links: Drop links. Otherwise each becomes the word `url`.
        remove_mentions: Drop @names. Otherwise each becomes the word `user`.
        remove_hashtags: Drop #tags. Otherwise their word stays.
        remove_punctuation: Drop every mark and symbol. Otherwise each is a token.
        remove_stop_words: Drop scikit-learn's English stop words.
        keep_negations: Keep "not", "never" and their like, although they are stop words.
        stem: Cut each word to its English Snowball stem.
        max_tokens: Tokens past this many are cut off.
        vocabulary_size: The most token ids there may be.
        min_count: How often the public data must hold a word for it to get an id.
        glove: GloVe's text file, plain or compressed, for the networks that start from it.
    """

    remove_links: bool = False
    remove_mentions: bool = False
    remove_hashtags: bool = False
    remove_punctuation: bool = False
    remove_stop_words: bool = False
    keep_negations: bool = False
    stem: bool = False
    max_tokens: int = 256
    vocabulary_size: int = 32_768
    min_count: int = 2
    glove: str | None = None

    def __post_init__(self) -> None:
        require_at_least("max_tokens", self.max_tokens, 1)
        require_at_least("vocabulary_size", self.vocabulary_size, FIRST_WORD + 1)

    def words(self, text: str, joins_marks: bool = True) -> list[str]:
        """Return a text's cleaned words, after those of any cells that stand before it."""
        *cells, text = text.split(CELL_END)
        text = html.unescape(text).replace("’", "'")
        joins_marks = joins_marks and not text.isascii()
        text = unicodedata.normalize("NFC", text) if joins_marks else text
        patterns = text_patterns(joins_marks)
        text = LINK.sub(" " if self.remove_links else " url ", text)
        text = patterns.mention.sub(" " if self.remove_mentions else " user ", text)
        if self.remove_hashtags:
            text = patterns.hashtag.sub(" ", text)
        token = patterns.word if self.remove_punctuation else patterns.word_or_symbol
        words = token.findall(text.lower())
        if self.remove_stop_words:
            stop_words = _stop_words(self.keep_negations)
            words = [word for word in words if word not in stop_words]
        words = words[: self.max_tokens]
        words = _stemmer().stemWords(words) if self.stem else words
        return [*chain.from_iterable(map(_words_of_cell, cells)), *words]


@dataclass(frozen=True)
class Tokenizer:
    """Gives each word an id: its place in `vocabulary`, or without one, a hash.

    With `pretrained`, that model's own tokenizer reads the text as it is, and one is added to
    each of its ids. With `as_sentence_model`, the model's prompt and length apply too. With
    `ngrams`, a text becomes the set of its words, its pairs of words and its words' pieces, all
    hashed. With `joins_marks`, texts are composed (NFC), and combining marks belong to their word.
    """

    text: Text
    vocabulary: tuple[str, ...] | None = None
    pretrained: str | None = None
    ngrams: bool = False
    as_sentence_model: bool = False
    joins_marks: bool = True

    @classmethod
    def from_public(
        cls, text: Text, public_texts: Iterable[str], joins_marks: bool = True
    ) -> "Tokenizer":
        """Learn a vocabulary. Never pass private texts: the words themselves would leak."""
        counts = Counter(
            word for sample in public_texts for word in text.words(sample, joins_marks)
        )
        common = counts.most_common(text.vocabulary_size - FIRST_WORD)
        vocabulary = tuple(word for word, count in common if count >= text.min_count)
        return cls(text, vocabulary, joins_marks=joins_marks)

    @property
    def size(self) -> int:
        if self.pretrained:
            return len(self.of_model) + 1
        if self.vocabulary is None:
            return NGRAM_IDS if self.ngrams else self.text.vocabulary_size
        return FIRST_WORD + len(self.vocabulary)

    def ids(self, text: str) -> list[int]:
        """Return at least one id: a text with nothing left is one unknown word."""
        if self.pretrained:
            text = unicodedata.normalize("NFC", text) if self.joins_marks else text
            tokens = self.of_model.encode(text.replace(CELL_END, "; "))
            return [token + 1 for token in tokens] or [1]
        words = self.text.words(text, self.joins_marks)
        return (_ngram_ids(words) if self.ngrams else list(map(self._id, words))) or [UNKNOWN]

    @property
    def of_model(self) -> PretrainedTokenizer:
        """The tokenizer of the model `pretrained`, just as it is used."""
        return pretrained_tokenizer(self.pretrained, self.as_sentence_model, self.text.max_tokens)

    def word_id(self, word: str) -> int | None:
        """Return the id of an unstemmed word, or None unless it is exactly one known token."""
        ids = self.ids(word)
        return ids[0] if len(ids) == 1 and ids[0] != UNKNOWN else None

    def __call__(self, texts: Collection[str]) -> Tokens:
        encoded = [np.array(self.ids(text), np.int32) for text in texts]
        ids = np.concatenate([np.empty(0, np.int32), *encoded])
        starts = np.cumsum([0, *map(len, encoded)])
        return Tokens(torch.from_numpy(ids), torch.from_numpy(starts), texts)

    def _id(self, word: str) -> int:
        if self.vocabulary is None:
            return _hash_term(word, self.size)
        return self._positions.get(word, UNKNOWN)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary or (), FIRST_WORD)}


def with_cells(texts: np.ndarray, others: Records) -> np.ndarray:
    """Put each row's other columns before its text, so that any text network uses both."""
    if not others.columns:
        return texts
    joined = (CELL_END.join([*others.cells(row), text]) for row, text in enumerate(texts))
    return np.fromiter(joined, object, len(texts))


def _hash_term(term: str, size: int) -> int:
    return FIRST_WORD + zlib.crc32(term.encode()) % (size - FIRST_WORD)


def _ngram_ids(words: list[str]) -> list[int]:
    ids = {_hash_term(f"{first} {second}", NGRAM_IDS) for first, second in pairwise(words)}
    return sorted(ids.union(*map(_ids_of_word, words)))


@lru_cache(100_000)
def _ids_of_word(word: str) -> list[int]:
    """Hash a word and its character n-grams. A cell's word, `name=value`, has no n-grams."""
    lengths = () if "=" in word else (1, 2) if max(word) >= WITHOUT_SPACES else (4,)
    marked = f"<{word}>"
    pieces = (f"#{marked[i : i + n]}" for n in lengths for i in range(len(marked) - n + 1))
    return [_hash_term(term, NGRAM_IDS) for term in (word, *pieces)]


def _words_of_cell(cell: str) -> list[str]:
    """Return a cell's words. A number gives several roundings, so that near numbers share some."""
    name, _, value = cell.partition(": ")
    if numeral := NUMERAL.match(value):
        number = float(numeral[0])
        octave = f"{'-' * (number < 0)}2^{math.frexp(number)[1]}"
        return [f"{name}={rounding}" for rounding in (octave, f"{number:.0e}", f"{number:.1e}")]
    ends = (4, 7, 10) if DAY.match(value) else (2,) if HOUR.match(value) else (None,)
    return [f"{name}={value[:end].lower()}" for end in ends]


def _combining_marks() -> str:
    """Return, as ranges of a character class, the marks and joiners that Python's \\w lacks."""
    marks = [code for code in range(0x300, 0x1F000) if unicodedata.category(chr(code))[0] == "M"]
    runs = groupby(enumerate(marks), key=lambda entry: entry[1] - entry[0])
    ranges = ([chr(code) for _, code in run] for _, run in runs)
    return "\u200c\u200d" + "".join(f"{run[0]}-{run[-1]}" for run in ranges)


@cache
def _stop_words(keep_negations: bool) -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return ENGLISH_STOP_WORDS - NEGATIONS if keep_negations else ENGLISH_STOP_WORDS


@cache
def _stemmer() -> Stemmer.Stemmer:
    return Stemmer.Stemmer("english")
