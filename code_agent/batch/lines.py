"""Reads the tasks of a batch, and checks every one before any starts."""

import asyncio
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from code_agent.agent import Agent
from code_agent.errors import ConfigError, Part, UnsupportedError
from code_agent.fleet.agent import FleetAgent
from code_agent.options import OPTIONS, Options
from code_agent.options.file import FORMATS, slip

Tasks = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
Levels = Sequence[Mapping[str, Any]]

MAX_BYTES = 64 * 2**20

_EXAMPLE = '{"prompt": "Fix the build"}'
_NUMBERS_SHOWN = 10
_HEADER = re.compile(
    r'"\s*((the|my|user|agent|task)[ _-]?)?'
    r'(prompt|task|instruction|description|text|title|input|request|query|question|todo|id|column ?1)s?\s*"'
    r"([,;\t].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class BatchLine:
    """A task that has passed every check."""

    number: int
    id: str
    key: str
    """Identifies it in a rerun: a hash of its content and its folder, but not of its line number."""
    prompt: Any
    options: dict[str, Any]
    place: list[Any]
    """Its folder, or on a fleet its URL and ref."""


async def checked_lines(agent: Agent, tasks: Tasks, levels: Levels) -> list[BatchLine]:
    """Raises one ConfigError for all the bad lines. `levels` are the options that each line overrides."""
    from_file = isinstance(tasks, str | os.PathLike)
    if isinstance(tasks, str | os.PathLike):
        entries: Iterable[tuple[int, Any]] = await asyncio.to_thread(_read, Path(tasks))
    elif isinstance(tasks, Mapping | bytes) or not isinstance(tasks, Iterable):
        raise ConfigError(f"A batch takes the path of a JSON Lines file, or a list such as [{_EXAMPLE}].")
    else:
        entries = enumerate(tasks, 1)
    checker, lines = _Checker(agent, levels), []
    problems: dict[tuple[Part, ...], list[int]] = {}
    for number, entry in entries:
        try:
            lines.append(await checker.check(number, _parse(entry) if from_file else entry))
        except (ConfigError, UnsupportedError) as error:
            problems.setdefault(error.parts, []).append(number)
    if problems:
        listed = (ConfigError(f"\n  {_numbers(numbers)}: ", *parts) for parts, numbers in problems.items())
        raise ConfigError(f"Nothing was started; fix {tasks if from_file else 'these'}:", *listed)
    if not lines:
        raise ConfigError(f"The batch has no tasks; give it one a line, such as {_EXAMPLE}.")
    return lines


class _Checker:
    def __init__(self, agent: Agent, levels: Levels) -> None:
        self._agent, self._levels = agent, levels
        self._ids: dict[str, int] = {}
        self._resumed: dict[str, int] = {}
        self._alike: Counter[str] = Counter()

    async def check(self, number: int, entry: object) -> BatchLine:
        entry = {"prompt": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping) or entry.get("prompt") is None:
            raise ConfigError(f'It needs a "prompt", as in {_EXAMPLE}.')
        options = {name: value for name, value in entry.items() if name not in ("id", "prompt")}
        if not isinstance(prompt := entry["prompt"], str | list | tuple):
            raise ConfigError('The "prompt" must be text.')
        if (id := entry.get("id")) is not None:
            if type(id) not in (str, int) or not (id := str(id)).strip():
                raise ConfigError('The "id" must be text or a whole number, and not empty.')
            if (earlier := self._ids.setdefault(id, number)) != number:
                raise ConfigError(f"Line {earlier} has the id {id!r} already.")
        place = await self._place(number, prompt, [*self._levels, options])
        digest = await asyncio.to_thread(_digest, [id, prompt, options, *place])
        self._alike[digest] += 1
        repeat = f"-{self._alike[digest]}" if self._alike[digest] > 1 else ""
        return BatchLine(number, id or digest[:8] + repeat, digest + repeat, prompt, options, place)

    async def _place(self, number: int, prompt: Any, levels: Levels) -> list[Any]:
        """Where the line would run, once it has passed the checks that can be made here."""
        agent = self._agent
        if isinstance(agent, FleetAgent):
            request = await asyncio.to_thread(agent.request, prompt, *levels)
            return [request["repo_url"], request["ref"]]
        plan = (await asyncio.to_thread(agent.prepare, prompt, *levels)).plan
        await self._check_session(number, plan.options)
        return [str(plan.repo_path)]

    async def _check_session(self, number: int, options: Options) -> None:
        if named := [name for name in options.model_fields_set if OPTIONS[name].session == "names"]:
            raise ConfigError(f"A task may run again, so it cannot name its session; leave {named[0]} out.")
        if options.resume is None:
            if options.fork:
                raise ConfigError("fork needs resume, the id of the session to branch from.")
            return
        await self._agent.sessions.get(options.resume)
        if not options.fork and (earlier := self._resumed.setdefault(options.resume, number)) != number:
            raise ConfigError(f'Line {earlier} resumes that session already; add "fork": true.')


def _read(path: Path) -> list[tuple[int, str]]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"The file of tasks {path} is larger than {MAX_BYTES >> 20} MB; split it.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the tasks in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number = len(re.findall(rb"\r\n?|\n", error.object[: error.start])) + 1
        raise ConfigError(f"Line {number} of {path} is not UTF-8; save the file in that encoding.") from None
    if re.match(r'\s*\[\s*[{"]', text) and text.rstrip().endswith("]"):
        raise ConfigError(f"{path} is one JSON array; write one task a line, as `jq -c '.[]'` does.")
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    # A column of quoted cells is valid JSON Lines too, and its header would run as a task.
    first = lines[0][1].strip() if lines else ""
    if _HEADER.fullmatch(first) or (first.startswith('"') and path.suffix.lower() in (".csv", ".tsv")):
        raise ConfigError(f"{path} looks like CSV; write one task a line, such as {_EXAMPLE}.")
    return lines


def _parse(line: str) -> Any:
    try:
        return FORMATS[".json"](line.encode())
    except json.JSONDecodeError as error:
        problem = f"{error.msg}. {slip(line.encode(), error)}".rstrip()
        raise ConfigError(f"Not valid JSON at column {error.colno}: {problem}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Not valid JSON: {error}.") from None


def _digest(content: object) -> str:
    def plain(value: object) -> Any:
        return to_jsonable_python(value, bytes_mode="base64", fallback=name)

    def name(value: object) -> str:  # a function's address differs from run to run
        return str(getattr(value, "__qualname__", type(value).__qualname__))

    return hashlib.sha256(json.dumps(content, sort_keys=True, default=plain).encode()).hexdigest()[:32]


def _numbers(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _NUMBERS_SHOWN:,} more" if len(numbers) > _NUMBERS_SHOWN else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_NUMBERS_SHOWN]))}{more}"
