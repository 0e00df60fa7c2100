"""Reads a config file: TOML, JSON or YAML."""

import json
import math
import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from code_agent.errors import ConfigError

MAX_BYTES = 2**20
_MAX_VALUES = 200_000
"""Of a YAML file, with its aliases written out: a dozen lines of them can stand for billions."""
_SLIPS = {
    "```": "Remove the ``` lines around it.",
    r"\r[^\n]": "Its lines end in CR; save it with LF or CRLF.",
    "\xa0": "It has a no-break space there; type a plain one.",
    "[\u201c\u201d]": "It has curly quotes there; type straight ones.",
    r"(^|\s)(//|/\*)": "It cannot hold // or /* comments.",
    r",\s*[}\]]": "Remove the comma before the closing bracket.",
}
"""What people do to a file, and a parser reports only as something unexpected."""


def _toml(data: bytes) -> Any:
    import tomllib

    return tomllib.loads(data.decode("utf-8-sig"))


def _json(data: bytes) -> Any:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _check_keys([key for key, _ in pairs])
        return dict(pairs)

    return json.loads(data, object_pairs_hook=once)


def _yaml(data: bytes) -> Any:
    import yaml

    sizes: dict[yaml.Node, int] = {}

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
            assert node
            if not alias:
                pairs = isinstance(node, yaml.MappingNode)
                inner = (
                    () if isinstance(node, yaml.ScalarNode) else chain(*node.value) if pairs else node.value
                )
                sizes[node] = 1 + sum(sizes[each] for each in inner)
            if sizes.get(node, math.inf) > _MAX_VALUES:  # one that has no size yet holds itself
                problem = f"with its aliases written out, it has over {_MAX_VALUES:,} values"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
            return node

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError):
                problem = f"a value is no valid {node.tag.rpartition(':')[2]}; for text, put it in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            pairs = node.value if isinstance(node, yaml.MappingNode) else []  # `!!map` can be put on anything
            _check_keys([str(key.value) for key, _ in pairs])
            for key, value in pairs:
                # YAML would read `reasoning: off` as false, and `PYTHON: 3.10` as 3.1.
                if key.value in ("env", "headers") and isinstance(value, yaml.MappingNode):
                    texts = [each for pair in value.value if pair[0].value != "<<" for each in pair]
                elif key.value == "args" and isinstance(value, yaml.SequenceNode):
                    texts = value.value
                else:
                    texts = [value] if key.value in ("reasoning", "model") else []
                for text in texts:
                    if isinstance(text, yaml.ScalarNode) and not text.tag.endswith(":null"):
                        text.tag = "tag:yaml.org,2002:str"
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(data, Loader)
    except yaml.MarkedYAMLError as error:
        # Its own text quotes the line, which may hold a key.
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except (yaml.YAMLError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _check_keys(keys: list[str]) -> None:
    seen: set[str] = set()
    for key in keys:
        if re.search(r"[\ud800-\udfff]", key):
            raise ValueError(f"the key {key!r} holds half of a surrogate pair")
        if key in seen:  # the later would silently replace the earlier, which may be a deny list
            raise ValueError(f'the key "{key}" is given twice')
        seen.add(key)


FORMATS: dict[str, Callable[[bytes], Any]] = {".toml": _toml, ".json": _json, ".yaml": _yaml, ".yml": _yaml}


def read_bytes(path: Path, kind: str = "file") -> bytes:
    """A small file's content. Raises OSError, or ConfigError for a large one."""
    with path.expanduser().open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"The {kind} {path} is larger than {MAX_BYTES >> 20} MB.")
    return data


def read_config(path: Path) -> Any:
    """The file's data; an empty YAML file gives an empty mapping."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise ConfigError(f"The config file {path} must end in one of {', '.join(FORMATS)}.")
    try:
        data = read_bytes(path, "config file")
        content = FORMATS[suffix](data)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ConfigError(f"The config file {path} is not UTF-8; save it in that encoding.") from error
    except (ValueError, RecursionError) as error:
        problem = f"{error}. {slip(data, error)}".rstrip()
        raise ConfigError(f"The config file {path} is not valid {suffix[1:].upper()}: {problem}") from None
    return {} if content is None else content


def slip(data: bytes, error: Exception) -> str:
    """The likely cause of a parser's error, from the line that it names and the one before; or nothing."""
    if not data.strip():
        return "It is empty."
    if not (named := re.search(r"line (\d+)", str(error))):
        return ""
    number = int(named[1])
    near = "\n".join(data.decode("utf-8-sig", "replace").split("\n")[max(number - 2, 0) : number])
    return next((cause for sign, cause in _SLIPS.items() if re.search(sign, near)), "")
