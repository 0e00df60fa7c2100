"""`python -m code_agent.testing SCRIPT.json`: a scripted model in a process of its own."""

import argparse
import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from code_agent.testing import ScriptedModel, Step, steps

_STEPS: dict[str, Callable[..., Step]] = {
    name: getattr(steps, name)
    for name in ("say", "think", "read", "write", "edit", "patch", "shell", "fail", "drop", "stall")
} | {"call": lambda name, arguments=None: steps.call(name, arguments)}


def _step(data: Any) -> Step:
    if not isinstance(data, dict) or len(data) != 1 or not data.keys() <= _STEPS.keys():
        raise ValueError(f"a step is an object with one key out of {', '.join(_STEPS)}; got {data!r}")
    [(name, value)] = data.items()
    if isinstance(value, dict):
        return _STEPS[name](**value)
    return _STEPS[name](*([] if value is None else value if isinstance(value, list) else [value]))


def _load(model: ScriptedModel, data: Any) -> None:
    """Load one script, a list of scripts, or a bare list of replies."""
    scripts = data if isinstance(data, list) else [data]
    if not all(isinstance(script, dict) and "replies" in script for script in scripts):
        scripts = [{"replies": scripts}]
    for script in scripts:
        replies = [reply if isinstance(reply, list) else [reply] for reply in script.pop("replies")]
        model.script(*([_step(step) for step in reply] for reply in replies), **script)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m code_agent.testing", description="Serve a scripted model and print its URL."
    )
    parser.add_argument("script", type=Path, help="a JSON file of scripts")
    path = parser.parse_args().script
    model = ScriptedModel(record=False)
    try:
        _load(model, json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"cannot load {path}: {error}")
    stop = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    with model:
        print(model.url, flush=True)
        signal.sigwait(stop)


if __name__ == "__main__":
    main()
