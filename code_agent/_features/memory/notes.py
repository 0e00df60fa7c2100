"""A note, and how notes are searched and merged."""

import heapq
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

NoteType = Literal["user", "feedback", "project", "reference"]
TYPES: tuple[NoteType, ...] = get_args(NoteType)
MAX_NOTE = 2000
"""In characters."""

_MAX_TERMS = 64
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]+")
"""Thai, Lao and CJK, where words are not set apart or carry their particles."""
# Any other difference may matter: `Foo` is not `foo`, `src/.` is not `src/`, and in a snippet spaces count.
_STOP = re.compile(r"(?<=[\w`)])(?:\.(?!\S)|\u3002)")
_FINAL_STOP = re.compile(rf"{_STOP.pattern}\Z")


@dataclass(frozen=True, slots=True)
class Note:
    """Something worth knowing in a later task."""

    id: int
    """Never used twice in one repo."""
    type: NoteType
    text: str
    saved: float
    """In seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class Organised:
    """What `Memory.organise` did."""

    merged: list[tuple[Note, Note]]
    """Each note that was removed, with the one that says all that it said."""
    stale: list[Note]
    """The notes that were set aside."""


def best(notes: Sequence[Note], query: str, limit: int) -> list[Note]:
    """Those that hold the most of the query, rare parts and whole words above all. Ties keep their order."""
    if not query.strip():
        return list(notes[:limit])
    texts = [_folded(note.text) for note in notes]
    scores = [0.0] * len(notes)
    for term in [*dict.fromkeys(_terms(_folded(query[:MAX_NOTE]).strip()))][:_MAX_TERMS]:
        holders = [at for at, text in enumerate(texts) if term in text]
        # The look back comes last, so that the engine can skip ahead to the term.
        word = re.compile(rf"{re.escape(term)}(?!\w)(?<!\w{re.escape(term)})")
        for group in (holders, [at for at in holders if word.search(texts[at])]):
            weight = math.log(1 + len(notes) / max(len(group), 1))
            for at in group:
                scores[at] += weight
    found = (at for at, score in enumerate(scores) if score)
    return [notes[at] for at in heapq.nlargest(limit, found, key=scores.__getitem__)]


def duplicates(notes: Sequence[Note]) -> Iterator[tuple[Note, Note]]:
    """Each note with a newer one of its type that is the same, or starts with it. `notes` are newest first.

    Only the start counts: after "Never do this.", the same sentence would mean the opposite. And only a newer
    note: a sentence that is said again alone may take back what once followed it.
    """
    keys = [(note.type, _FINAL_STOP.sub("", note.text)) for note in notes]
    keepers: dict[tuple[NoteType, str], Note | None] = dict.fromkeys(keys)
    for key, note in zip(keys, notes, strict=True):
        if keeper := keepers[key]:
            yield note, keeper
            continue
        for text in (key[1], *(note.text[: stop.start()] for stop in _STOP.finditer(note.text))):
            if keepers.get((note.type, text), note) is None:
                keepers[note.type, text] = note


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _terms(query: str) -> Iterator[str]:
    yield query
    yield from query.split()
    yield from re.findall(r"\w{2,}", _UNSPACED.sub(" ", query))
    for run in _UNSPACED.findall(query):
        yield from (run[at : at + 2] for at in range(max(len(run) - 1, 1)))
