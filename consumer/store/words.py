"""How text splits into searchable words, alike for the index and for a query."""

import functools
import re
import unicodedata

from consumer.model import Indexing

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
)
ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670]")  # with Hebrew and Arabic points
# The vowel signs of Indic and South-East Asian scripts belong to their word, though `\w` leaves them out.
SIGNS = "".join(char for char in map(chr, range(0x0900, 0x1800)) if unicodedata.category(char).startswith("M"))
# Each character of an unspaced script is a word, so that a phrase query finds any run of them.
WORD = re.compile(rf"[{UNSPACED}](?<=[\w{SIGNS}])|(?:[^\W_{UNSPACED}]+|[{SIGNS}](?<![{UNSPACED}]))+")
BETWEEN_WORDS = rf"(?:_|[^\w{SIGNS}])*+"
ASCII_WORDS = bytes(ord(char.lower() if char.isascii() and char.isalnum() else " ") for char in map(chr, range(256)))


def folded(text: str) -> str:
    """Without case, accents or compatibility forms."""
    if text.isascii():
        return text.lower()
    plain = ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", plain).casefold()


def words(text: str) -> list[str]:
    if text.isascii():
        return text.encode().translate(ASCII_WORDS).decode().split()
    return WORD.findall(folded(text))


def indexed_words(text: str, indexing: Indexing) -> list[str]:
    if indexing == "none":
        return []
    return list(map(stem, words(text))) if indexing == "stems" else words(text)


@functools.lru_cache(20_000)
def stem(word: str) -> str:
    from snowballstemmer.english_stemmer import EnglishStemmer  # type: ignore[import-untyped]

    return str(EnglishStemmer().stemWord(word)) if word.isascii() and len(word) < 64 else word
