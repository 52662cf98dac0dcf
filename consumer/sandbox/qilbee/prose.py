"""Text and vectors for generated records, cut from a long sample so that each costs one slice."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, product
from random import Random

SAMPLE_LENGTH = 1 << 17
VOCABULARY_SIZE = 8000
COMMON_WORDS = """
the of and to a in is for on with was at by from that not order customer stock tea coffee delivery price
asked today sold refund supplier shelf invoice late payment returned green box new week store discount
wants parcel morning checked damaged kettle receipt address warehouse changed weekend cancelled milk sugar
honey bread reminder complaint voucher courier ginger lemon cocoa teapot jasmine biscuit cinnamon oolong
"""


class Sample:
    def __init__(self, pieces: Sequence[str], separator: str) -> None:
        self._separator = separator.encode()
        encoded = [piece.encode() + self._separator for piece in pieces]
        self._text = b"".join(encoded)
        self._offsets = [0, *accumulate(map(len, encoded))]

    def cut(self, random: Random, count: int) -> bytes:
        """A run of `count` pieces, at most the whole sample. No piece needs escaping in JSON."""
        count = min(count, SAMPLE_LENGTH)
        first = int(random.random() * (SAMPLE_LENGTH - count))
        return self._text[self._offsets[first] : self._offsets[first + count]].removesuffix(self._separator)


def skewed(vocabulary: Sequence[str]) -> list[str]:
    """Words drawn by Zipf's law, which gives a search index a realistic load."""
    weights = [1 / rank for rank in range(1, len(vocabulary) + 1)]
    return Random(0).choices(vocabulary, weights, k=SAMPLE_LENGTH)


@cache
def english() -> Sample:
    syllables = ["".join(letters) for letters in product("bdfghklmnprstvz", "aeiou")]
    random = Random(0)
    invented = ["".join(random.choices(syllables, k=random.randint(2, 4))) for _ in range(VOCABULARY_SIZE)]
    return Sample(skewed(COMMON_WORDS.split() + invented), " ")


@cache
def chinese() -> Sample:
    characters = [chr(0x4E00 + offset) for offset in range(3000)]
    random = Random(0)
    words = ["".join(random.choices(characters, k=random.randint(1, 3))) for _ in range(VOCABULARY_SIZE)]
    return Sample(skewed(words), "")


@cache
def numbers() -> Sample:
    random = Random(0)
    return Sample([f"{random.uniform(-1, 1):.7f}" for _ in range(SAMPLE_LENGTH)], ",")
