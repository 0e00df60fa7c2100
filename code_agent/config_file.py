"""Reads a config file: TOML, JSON or YAML."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from code_agent.errors import ConfigError

MAX_BYTES = 2**20


def _toml(data: bytes) -> Any:
    import tomllib

    return tomllib.loads(data.decode("utf-8-sig"))


def _json(data: bytes) -> Any:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats([key for key, _ in pairs])
        return dict(pairs)

    return json.loads(data, object_pairs_hook=once)


def _yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            _refuse_repeats([str(key.value) for key, _ in node.value])
            for key, value in node.value:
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
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _refuse_repeats(keys: list[str]) -> None:
    seen: set[str] = set()
    for key in keys:
        if key in seen:  # the later would silently replace the earlier, which may be a deny list
            raise ValueError(f'the key "{key}" is given twice')
        seen.add(key)


FORMATS: dict[str, Callable[[bytes], Any]] = {".toml": _toml, ".json": _json, ".yaml": _yaml, ".yml": _yaml}


def read_config(path: Path) -> Any:
    """The file's data; an empty YAML file gives an empty mapping."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise ConfigError(f"The config file {path} must end in one of {', '.join(FORMATS)}.")
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"The config file {path} is larger than {MAX_BYTES >> 20} MB.")
        content = FORMATS[suffix](data)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ConfigError(f"The config file {path} is not UTF-8; save it in that encoding.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The config file {path} is not valid {suffix[1:].upper()}: {error}.") from None
    return {} if content is None else content
