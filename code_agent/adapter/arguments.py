"""A tool call's arguments, from the text that the model wrote."""

import json
import math
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 64
"""Events, stores and requests all serialise arguments by recursion."""


def parse_arguments(text: str) -> dict[str, Any]:
    """Raises ValueError for all but a JSON object that can be stored and sent again. No text is `{}`."""
    try:
        arguments = _DECODER.decode(text.strip() or "{}")
        if not isinstance(arguments, dict):
            raise ValueError("it is another kind of value")
        if not too_deep(arguments):
            return arguments
    except RecursionError:
        pass
    raise ValueError(f"it is nested over {MAX_DEPTH} deep")


def too_deep(arguments: Mapping[str, Any]) -> bool:
    level: list[Any] = [*arguments.values()]
    for _ in range(MAX_DEPTH):
        nested = [each.values() if isinstance(each, dict) else each for each in level if type(each) in _NESTS]
        if not nested:
            return False
        level = [value for each in nested for value in each]
    return True


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):  # no server would take it back
        raise ValueError(f"{number[:20]} is no finite number")
    return value


_NESTS = (dict, list)
_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
