"""A conversation's record: the items of Codex's history, one a line, which a new thread is given."""

import json
from collections.abc import Callable
from pathlib import Path

from code_agent.adapter import JournalLost
from code_agent_codex.settings import Json

NOTED = frozenset({"rawResponseItem/completed", "item/started", "item/completed", "turn/completed"})
_FILE = "items.jsonl"
_KEPT_PROMPTS = 80_000
"""How many characters of the latest prompts outlive a compaction, as in Codex."""
_HANDOVER = "The conversation so far was compacted. Continue from this summary of it:\n"


class CodexJournal:
    """Appends as items arrive, so the file is whole however the task ends."""

    def __init__(self, folder: Path, conceal: Callable[[bytes], bytes]) -> None:
        self._path, self._conceal = folder / _FILE, conceal
        self._compacted: list[Json] | None = None
        """During a compaction, what the model has answered."""

    def note(self, method: str, params: Json) -> None:
        match method, params:
            case "rawResponseItem/completed", {"item": item} if self._compacted is not None:
                self._compacted.append(item)
            case "rawResponseItem/completed", {"item": item} if not _from_setup(item):
                self._append(item)
            case "item/started", {"item": {"type": "contextCompaction"}}:
                self._compacted = []
            case "item/completed", {"item": {"type": "contextCompaction"}}:
                self._append({"type": "compacted", "into": _digest(self._compacted or [])})
                self._compacted = None
            case "turn/completed", _:
                self._compacted = None

    def read(self) -> list[Json]:
        """The history to continue from. It blocks."""
        items: list[Json] = []
        whole = True
        try:
            with self._path.open("rb") as lines:
                for item in map(json.loads, lines):
                    if item["type"] == "compacted":
                        items, whole = [*_latest_prompts(items), *item["into"]], bool(item["into"])
                    else:
                        items.append(item)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise JournalLost(f"Codex's journal cannot be read: {error!r}.") from error
        if not (items and whole):
            raise JournalLost("Codex's journal does not hold the conversation.")
        return items

    def _append(self, item: Json) -> None:
        with self._path.open("ab") as file:
            file.write(self._conceal(json.dumps(item).encode()) + b"\n")


def _from_setup(item: Json) -> bool:
    """Tools and instructions, which each new thread gets afresh. A hook's remark belongs to its call."""
    kinds = (item.get("internal_chat_message_metadata_passthrough") or {}).get("content_item_kinds") or ()
    remark = any(kind.startswith("hooks.") for kind in kinds)
    return item["type"] == "configuration_update" or (item.get("role") == "developer" and not remark)


def _digest(answer: list[Json]) -> list[Json]:
    """The summary that stands for the history. Codex does not show the sealed one of OpenAI's servers."""
    summaries = [_text(item) for item in answer if item.get("role") == "assistant"]
    return [_prompt(_HANDOVER + summary) for summary in summaries[-1:]]


def _latest_prompts(items: list[Json]) -> list[Json]:
    kept: list[Json] = []
    room = _KEPT_PROMPTS
    for item in reversed(items):
        text = _text(item) if item.get("role") == "user" else ""
        if room > 0 and text and not text.startswith(_HANDOVER):
            kept.append(_prompt(text[:room]))
            room -= len(text)
    return kept[::-1]


def _text(message: Json) -> str:
    return "\n".join(part["text"] for part in message["content"] if "text" in part)


def _prompt(text: str) -> Json:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
