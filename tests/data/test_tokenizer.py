import pytest

import fedbeat as fb
from fedbeat.data.inputs.text import UNKNOWN, Tokenizer

TWEET = "@Bob NOT loving the #rain &amp; http://t.co/x"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "user not loving the # rain & url"),
        ({"remove_links": True}, "user not loving the # rain &"),
        ({"remove_mentions": True}, "not loving the # rain & url"),
        ({"remove_hashtags": True}, "user not loving the & url"),
        ({"remove_punctuation": True}, "user not loving the rain url"),
        ({"remove_stop_words": True}, "user loving # rain & url"),
        ({"remove_stop_words": True, "keep_negations": True}, "user not loving # rain & url"),
        ({"stem": True}, "user not love the # rain & url"),
        ({"max_tokens": 2}, "user not"),
    ],
)
def test_each_cleaning_step_has_its_own_switch(options, words):
    assert fb.Text(**options).words(TWEET) == words.split()


def test_placeholders_for_links_and_mentions_are_cleaned_like_the_real_ones():
    assert fb.Text(remove_links=True, remove_mentions=True).words("USER a user URL") == [
        "a",
        "user",
    ]


def test_the_vocabulary_keeps_the_commonest_words():
    tokenizer = Tokenizer.from_public(fb.Text(vocabulary_size=4), ["b a b c", "a b c a b d"])
    assert tokenizer.ids("a b c") == [3, 2, UNKNOWN]


def test_hashed_ids_are_crc32_so_that_every_site_agrees():
    assert Tokenizer(fb.Text(vocabulary_size=1002)).ids("123456789") == [2 + 0xCBF43926 % 1000]


def test_a_text_that_is_empty_after_cleaning_still_has_a_token():
    assert Tokenizer(fb.Text(remove_mentions=True)).ids("@bob") == [UNKNOWN]
