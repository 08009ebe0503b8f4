"""Matching banned words in generated text."""

import pytest

from simonlm.engine.banned_words import BannedWords


@pytest.mark.parametrize(
    ("word", "before", "new", "banned"),
    [
        ("cat", "", "cat", True),
        ("cat", "a c", "at", True),
        ("cat", "a", " cat's", True),
        ("cat", "“c", "at”", True),
        ("cat", "a\\nc", "at", True),
        (" cat", "(", "cat", True),
        ("cat", "a", " category", False),
        ("cat", "a", " concat", False),
        ("cat", "é", "cat", True),
        ("cat", "éc", "at", False),
        ("cat", "a", " Cat", False),
        ("cat", "a cat", " is", False),
        ("New York", "in New", " York", True),
        ("—", "a", "—b", True),
        ("猫", "一只", "猫在", True),
    ],
)
def test_a_banned_word_is_matched_whole(word, before, new, banned):
    assert BannedWords([word]).completed_by(before.encode(), new.encode()) == banned


def test_the_last_byte_of_a_character_can_complete_a_banned_word():
    data = "a café".encode()
    assert BannedWords(["café"]).completed_by(data[:-1], data[-1:])
