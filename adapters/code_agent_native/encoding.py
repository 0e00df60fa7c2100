"""Turns a history into a request's bytes, encoding each part of it only once."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from secrets import token_hex

from code_agent_native.reply import Json

_MARK = token_hex(16)
_SLICE = 2**18


@dataclass(frozen=True, slots=True)
class Picture:
    """A data URL, or its end. It needs no escaping, which for 25 MB would hold the event loop."""

    url: str
    start: int = 0

    def slices(self) -> Iterator[bytes]:
        return (
            self.url[start : start + _SLICE].encode() for start in range(self.start, len(self.url), _SLICE)
        )


Piece = bytes | Picture


def split_url(url: str) -> tuple[str, Picture]:
    """A data URL's media type and its base64."""
    comma = url.index(",")
    return url[len("data:") : comma].removesuffix(";base64"), Picture(url, comma + 1)


def with_pictures(item: Json) -> Json:
    """A history item, ready for `encode`."""
    name = "output" if "output" in item else "content"
    if not isinstance(blocks := item.get(name), list):
        return item
    marked = [
        each | {"image_url": Picture(each["image_url"])} if "image_url" in each else each for each in blocks
    ]
    return item | {name: marked}


def encode(value: object) -> list[Piece]:
    pictures: list[Picture] = []

    def mark(picture: Picture) -> str:
        pictures.append(picture)
        return _MARK

    # A file name that is not UTF-8 holds lone surrogates, which servers refuse.
    data = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=mark).encode(errors="replace")
    if not pictures:
        return [data]
    first, *rest = data.split(_MARK.encode())
    return [first, *(piece for pair in zip(pictures, rest, strict=True) for piece in pair)]


def is_reply(item: Json) -> bool:
    """Whether the model wrote this item."""
    return item.get("role") != "user" and item.get("type") != "function_call_output"


class EncodedHistory:
    """The messages of the last request. A turn is a run of items from one side, the model's or ours."""

    def __init__(self, translate: Callable[[Sequence[Json], Sequence[Json]], Iterable[Json]]) -> None:
        """`translate` takes a turn and the one before it, and gives the wire's messages."""
        self._translate = translate
        self.clear()

    def clear(self) -> None:
        self._items: list[Json] = []
        self._turns: list[tuple[list[Json], int]] = []
        """Each turn, and how many pieces come before its own."""
        self._pieces: list[Piece] = []

    def encoded(self, items: list[Json]) -> list[Piece]:
        """The messages, each after a comma."""
        done = len(self._items)
        # Lists compare their members by identity first, so this costs almost nothing.
        if items[:done] != self._items:
            self.clear()
            done = 0
        elif 0 < done < len(items) and is_reply(items[done]) == is_reply(items[done - 1]):
            turn, start = self._turns.pop()
            del self._pieces[start:]
            done -= len(turn)
        for _, group in groupby(items[done:], is_reply):
            turn, before = list(group), self._turns[-1][0] if self._turns else []
            self._turns.append((turn, len(self._pieces)))
            for message in self._translate(turn, before):
                self._pieces += [b",", *encode(message)]
        self._items = items.copy()
        return self._pieces


class Body:
    """A request's content, which can be sent more than once."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        try:
            self.content: bytes | Body = b"".join(pieces)  # type: ignore[arg-type]
        except TypeError:
            self.content = self
            self.size = sum(
                len(each) if isinstance(each, bytes) else len(each.url) - each.start for each in pieces
            )
        else:
            self.size = len(self.content)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        waiting: list[bytes] = []
        for piece in self._pieces:
            if isinstance(piece, bytes):
                waiting.append(piece)
                continue
            yield b"".join(waiting)
            waiting.clear()
            for data in piece.slices():
                yield data
        yield b"".join(waiting)
