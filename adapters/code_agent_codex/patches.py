"""Codex's patch format, as canonical calls and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from code_agent_codex.settings import Json

_HEADER = re.compile(r"\*\*\* (Add|Update|Delete) File: (.+)")
_MOVE = "*** Move to: "
_UNNAMEABLE = re.compile(r"[\0-\x1f\ud800-\udfff]")
"""Codex drops a tab or a CR inside a path, and so would change another file than the one judged."""
_GAP = "\n@@\n"
"""Stands between the hunks of one file, in `old_string` and `new_string`."""


@dataclass(slots=True)
class Section:
    """What a patch does to one file."""

    verb: str
    path: str
    move_to: str | None = None
    lines: list[str] = field(default_factory=list)

    def calls(self) -> list[tuple[str, Json]]:
        """The canonical name and arguments of its call; a move has a second, for where it lands."""
        if self.verb == "Add":
            content = "".join(f"{line[1:]}\n" for line in self.lines)
            return [("Write", {"file_path": self.path, "content": content})]
        edit: Json = {"file_path": self.path, "old_string": self._side("-"), "new_string": self._side("+")}
        if self.move_to:
            landing = {"file_path": self.move_to, "content": edit["new_string"], "moved_from": self.path}
            return [("Edit", edit | {"move_to": self.move_to}), ("Write", landing)]
        return [("Edit", edit | {"delete": True} if self.verb == "Delete" else edit)]

    def rewritten(self, inputs: Sequence[Mapping[str, Any]]) -> "Section":
        """The section that does what `inputs` say, which are its calls' arguments after a callback."""
        new, old = inputs[0], self.calls()[0][1]
        paths = [each["file_path"] for each in inputs]
        if not all(isinstance(path, str) and path.isprintable() and path == path.strip() for path in paths):
            raise ValueError("a patch cannot name that path")
        section = replace(self, path=paths[0], move_to=paths[1] if self.move_to else None)
        if self.verb == "Add":
            section.lines = _marked("+", new["content"].removesuffix("\n")) if new["content"] else []
        elif (new["old_string"], new["new_string"]) != (old["old_string"], old["new_string"]):
            section.verb, section.lines = "Update", []
            for before, after in zip(
                new["old_string"].split(_GAP), new["new_string"].split(_GAP), strict=True
            ):
                section.lines += ["@@", *_marked("-", before), *_marked("+", after)]
        return section

    def _side(self, mark: str) -> str:
        hunks: list[list[str]] = []
        for previous, line in zip(["@@", *self.lines], self.lines, strict=False):
            if line.startswith(("@@", "***")):
                continue
            if previous.startswith("@@") or not hunks:
                hunks.append([])
            if line[:1] in ("", " ", mark):
                hunks[-1].append(line[1:])
        return _GAP.join("\n".join(hunk) for hunk in hunks)


def _marked(mark: str, text: str) -> list[str]:
    return [mark + line for line in text.split("\n")] if text else []


def parse(patch: str) -> list[Section]:
    """Read a patch, or raise ValueError. Only `render` of the result may be given to Codex."""
    lines = [line.removesuffix("\r") for line in patch.strip().split("\n")]
    if lines[0].strip() != "*** Begin Patch" or lines[-1].strip() != "*** End Patch":
        raise ValueError("it must start with '*** Begin Patch' and end with '*** End Patch'")
    sections: list[Section] = []
    for number, line in enumerate(lines[1:-1], 2):
        last = sections[-1] if sections else Section("", "")
        updating = last.verb == "Update"
        # Within an update, an indented header is a line of context.
        if header := _HEADER.fullmatch(line.rstrip() if updating else line.strip()):
            # Codex trims a path, so the gate would judge another file than the one that is changed.
            sections.append(Section(header[1], header[2].strip()))
        elif updating and line.rstrip().startswith(_MOVE) and not (last.lines or last.move_to):
            last.move_to = line.rstrip().removeprefix(_MOVE).strip()
        elif (last.verb == "Add" and line.startswith("+")) or (
            updating and (not line or line.startswith((" ", "+", "-", "@@", "*** End of File")))
        ):
            last.lines.append(line)
        else:
            raise ValueError(f"line {number} is neither a file's header nor part of a hunk: {line[:200]!r}")
    if not sections:
        raise ValueError("it names no file")
    if any(_UNNAMEABLE.search(each.path + (each.move_to or "")) for each in sections):
        raise ValueError("it names a path with a control character, or with bytes that are not UTF-8")
    return sections


def render(sections: Sequence[Section]) -> str:
    lines = ["*** Begin Patch"]
    for section in sections:
        lines.append(f"*** {section.verb} File: {section.path}")
        lines += [_MOVE + section.move_to] if section.move_to else []
        lines += section.lines
    return "\n".join([*lines, "*** End Patch\n"])
