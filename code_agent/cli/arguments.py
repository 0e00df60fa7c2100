"""Checks the values of flags, for argparse."""

import math
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class Once(Action):
    """For a file that a second one would replace without a word, with its rules or its servers."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest, None) not in (None, value):
            raise ArgumentError(self, "it is given twice; put both in one file")
        setattr(args, self.dest, value)


def filled(value: str) -> str:
    # An unset shell variable must not turn `--repo "$DIR"` into the current folder.
    if not value.strip():
        raise ArgumentTypeError("it is empty")
    return value


def count(value: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", value):
        raise ArgumentTypeError(f"{value!r} is not a whole number from 1")
    return int(value)


def amount(value: str) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{value!r} is not a number above 0")


def seconds(value: str) -> float:
    if not re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?", value):
        raise ArgumentTypeError(f"{value!r} is not a number of seconds")
    return float(value)


def age(value: str) -> float:
    """In seconds. The unit is required, since `30` may be meant as days."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", value)):
        raise ArgumentTypeError(f"{value!r} is not a number with a unit (s, m, h, d or w), such as 30d")
    return float(found[1]) * _SECONDS[found[2]]
