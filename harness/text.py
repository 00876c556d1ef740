"""Tidies text, splits it into sentences and words, and ranks texts by the words shared with a query."""

import collections
import functools
import math
import re
import threading
import unicodedata
from collections.abc import Mapping, Sequence

import Stemmer

from turnbudget.harness.runtime import MEGABYTE, cached_by_text

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")
_PLAIN_WORD = re.compile(r"[a-z0-9]+")


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def statements(text: str) -> list[str]:
    """Sentences, where a line's end ends one too."""
    return [sentence for line in text.splitlines() for sentence in sentences(line)]


def plain_words(text: str) -> set[str]:
    return set(_PLAIN_WORD.findall(text.lower()))


def lower_in_place(text: str) -> str:
    """In lower case, with every offset as it was. One letter would otherwise become two."""
    return text.replace("İ", "i").lower()


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def clipped(text: str, characters: int) -> str:
    line = single_spaced(text[: characters * 4])
    return line if len(line) <= characters and len(text) <= characters * 4 else line[:characters] + "…"


def encodable(text: str) -> str:
    """No client can send half of a surrogate pair, and one in a history fails every later request."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def without_colours(text: str) -> str:
    """Without the escapes that a terminal's colours leave in a log or a copy."""
    return _COLOUR.sub("", text)


K1, B = 1.2, 0.75
CACHED_BYTES = 100 * MEGABYTE
TERM_BYTES = 90  # a string, and its place in a table

UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # \w leaves out vowel signs
_RUN = re.compile(rf"[{UNSPACED}]+")
_WORD = re.compile(rf"(?:[^\W_]|[{_MARKS}])+")
_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
_FUNCTION_WORDS = """
    a an the this that these those some any each there here and or but if so as than then also just very
    i me my we us our you your he him his she her it its they them their s t d ll m re ve
    am is are was were be been being do does did has have had will would shall should can could might
    of to in on at by for from with about into onto what which who whom whose when where why how please
"""
_local = threading.local()  # a stemmer is not thread-safe


def keywords(text: str) -> set[str]:
    """The terms that say what a text is about: all but English function words."""
    return set(terms(text)) - function_words()


@functools.cache
def function_words() -> frozenset[str]:
    """English words that say nothing of a subject, as terms."""
    return frozenset(terms(_FUNCTION_WORDS))


def terms(text: str) -> list[str]:
    """The stemmed words of a text in lower case, then the character pairs of any script without spaces."""
    if not hasattr(_local, "stemmer"):
        _local.stemmer = Stemmer.Stemmer("english")
    if text.isascii():
        lowered = text if text.islower() else _HUMP.sub(" ", text).lower()
        return list(_local.stemmer.stemWords(_PLAIN_WORD.findall(lowered)))
    text = _HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    pairs = [run[i : i + 2] for run in _RUN.findall(text) for i in range(max(1, len(run) - 1))]
    return [*_local.stemmer.stemWords(_WORD.findall(_RUN.sub(" ", text))), *pairs]


@cached_by_text(CACHED_BYTES, lambda found: TERM_BYTES * len(found[0]))
def _frequencies(text: str) -> tuple[Mapping[str, int], int]:
    found = terms(text)
    return collections.Counter(found), len(found)


def bm25(query: str, texts: Sequence[str]) -> list[float]:
    """A score for each of `texts`, in their order. It is 0 for one that shares no keyword with `query`."""
    documents = [_frequencies(text) for text in texts]
    mean_length = sum(length for _, length in documents) / max(1, len(documents)) or 1
    asked = set(_frequencies(query)[0])  # cached, since it may be a long task that every build repeats
    wanted = asked - function_words() or asked
    shared = [sorted(counts.keys() & wanted) for counts, _ in documents]
    texts_with = collections.Counter(term for found in shared for term in found)
    weight = {term: math.log(1 + (len(texts) - n + 0.5) / (n + 0.5)) for term, n in texts_with.items()}
    return [
        sum(
            weight[term] * counts[term] * (K1 + 1) / (counts[term] + K1 * (1 - B + B * length / mean_length))
            for term in found
        )
        for found, (counts, length) in zip(shared, documents, strict=True)
    ]
