"""A conversation's items, and how many tokens they make."""

from collections.abc import Iterable
from secrets import token_hex

from code_agent_native.items import count_images, text_of
from code_agent_native.reply import Json

_IMAGE_TOKENS = 1500
_ITEM_TOKENS = 4


def tokens(text: str) -> int:
    """About four ASCII characters a token; a CJK character, with two more bytes in UTF-8, is one."""
    extra = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return (2 * len(text) + 3 * extra + 7) // 8


def weight(item: Json) -> int:
    return _ITEM_TOKENS + tokens(text_of(item)) + _IMAGE_TOKENS * count_images(item)


def excerpt(text: str, limit: int) -> str:
    """The start and the end of a text, in about `limit` tokens."""
    size = tokens(text)
    if size <= limit:
        return text
    half = len(text) * limit // size // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"


class History:
    def __init__(self, overhead: str) -> None:
        """`overhead` is what each request holds besides: the instructions and the tools."""
        self.items: list[Json] = []
        self.pinned: list[Json] = []
        """What the user has said in this turn, which is never cut."""
        self._overhead = tokens(overhead)
        self.floor = self._overhead
        """The weight of all that cannot be cut."""
        self.weight = self._overhead
        self._call_ids: set[str] = set()
        self._billed: tuple[int, int] | None = None

    def add(self, item: Json, *, pin: bool = False) -> None:
        self.items.append(item)
        self.weight += (size := weight(item))
        if pin:
            self.pinned.append(item)
            self.floor += size
        if "call_id" in item:
            self._call_ids.add(item["call_id"])

    def unpin(self) -> None:
        self.pinned, self.floor = [], self._overhead

    def replace(self, items: Iterable[Json]) -> None:
        self.items, self.weight, self._call_ids = [], self._overhead, set()
        for item in items:
            self.add(item)

    def free_id(self, call_id: str) -> str:
        """A server that counts its ids from zero repeats those of a resumed conversation."""
        return f"call_{token_hex(12)}" if call_id in self._call_ids else call_id

    def correct(self, input_tokens: int) -> None:
        """Take note of what the server counted for the items as they are now."""
        if input_tokens:
            self._billed = input_tokens, self.weight

    @property
    def size(self) -> float:
        """The next request, in the model's own tokens."""
        if self._billed is None:
            return self.weight
        counted, weighed = self._billed
        scale = min(max(counted / weighed, 0.5), 2)
        # Some servers count only what they had not cached, or what was left after their own silent cut.
        return max(counted + (self.weight - weighed) * scale, self.weight / 2)
