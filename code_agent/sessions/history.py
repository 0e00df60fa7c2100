"""Questions about a transcript."""

from collections.abc import Sequence
from dataclasses import replace

from code_agent._workspace.disk import display
from code_agent._workspace.patch import sections
from code_agent.sessions.records import Message

CONVERSATION = frozenset({"user", "assistant", "tool_call", "tool_result"})
"""The roles that a vendor's own files hold too."""
ISOLATED = "isolated"
"""The `name` of a patch that was made in a private copy."""
REDONE = "redone"
"""The `name` of a patch that a redo put back. Its `text` has the paths."""
IN_BACKEND = "backend"
"""The `name` of a patch of which some is in a backend, where a session cannot reach it."""


def interrupted(history: Sequence[Message]) -> list[Message]:
    """A result for each call that has none."""
    calls = {}
    for message in history:
        key = message.task_id, message.parent_call_id, message.call_id
        if message.role == "tool_call":
            calls[key] = message
        elif message.role == "tool_result":
            calls.pop(key, None)
    text = "This call was interrupted before it ended; it may have run in part."
    return [
        replace(call, role="tool_result", text=text, input=None, is_error=True) for call in calls.values()
    ]


def undoable(history: Sequence[Message]) -> list[Message]:
    """The session's own patches that have not been undone, oldest first."""
    patches: list[Message] = []
    for message in history:
        if message.role == "patch" and message.repo_path:
            patches.append(message)
        elif message.role == "undo":
            places = (at for at in reversed(range(len(patches))) if patches[at].task_id == message.task_id)
            if (place := next(places, None)) is not None:
                del patches[place]
    return patches


def unapplied(history: Sequence[Message]) -> list[Message]:
    """The patches of isolated tasks that are not in the user's folder, oldest first."""
    made = {each.task_id: each for each in history if each.role == "patch" and each.name == ISOLATED}
    latest = {each.task_id: each for each in history if each.role in ("patch", "undo")}
    return [patch for task, patch in made.items() if latest[task] is patch or latest[task].role == "undo"]


def inherited(history: Sequence[Message]) -> list[Message]:
    """The history as a branch gets it: every call has a result, and the patches stay the parent's to undo."""
    copies = [replace(message, repo_path=None) if message.role == "patch" else message for message in history]
    return copies + interrupted(history)


def paths(patch: bytes | None) -> list[str]:
    """The files that a patch names."""
    named = (path for part in (sections(patch) if patch else ()) for path in (part.old_path, part.new_path))
    return [display(path) for path in dict.fromkeys(named) if path]
