"""A team's shared list. No method waits, so each is atomic among the tasks of one event loop."""

from dataclasses import dataclass
from typing import Literal

from code_agent.tools.builtin.declare import Refusal

LEADER = "leader"

Status = Literal["pending", "in_progress", "completed"]


@dataclass(slots=True)
class _Item:
    id: int
    subject: str
    description: str
    status: Status = "pending"
    owner: str | None = None

    def __str__(self) -> str:
        state = f"{self.status}, {self.owner}" if self.owner else self.status
        return f"#{self.id} [{state}] {self.subject}{self.description and ': ' + self.description}"


class Board:
    def __init__(self) -> None:
        self._items: dict[int, _Item] = {}

    def __str__(self) -> str:
        return "\n".join(map(str, self._items.values())) or "The list is empty."

    def add(self, subject: str, description: str) -> str:
        if not subject.strip():
            raise Refusal("An item needs a subject.")
        item = _Item(len(self._items) + 1, subject, description)
        self._items[item.id] = item
        return str(item)

    def update(self, who: str, id: int, status: Status | None, owner: str | None) -> str:
        """Whoever starts or completes a free item owns it. Only its owner and the leader can change it."""
        item = self._items.get(id)
        if item is None:
            raise Refusal(f"There is no item #{id}. TaskList shows the ids.")
        if status is None and owner is None:
            raise Refusal("Give a status, an owner or both.")
        claims = status == "in_progress" and owner is None
        if item.owner not in (None, who) and (claims or who != LEADER):
            raise Refusal(f"Item #{item.id} belongs to {item.owner}; take another.")
        item.owner = owner or (None if status == "pending" else item.owner or who)
        item.status = status or item.status
        return str(item)

    def release(self, who: str) -> None:
        """Free what a teammate that has ended did not complete."""
        for item in self._items.values():
            if item.owner == who and item.status != "completed":
                item.status, item.owner = "pending", None
