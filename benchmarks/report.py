"""Rows as text, and the figures and chart of docs/benchmarks.md."""

import json
import math
import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from datetime import date
from html import escape
from importlib import import_module, metadata
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Row

START, END = "<!-- figures -->", "<!-- end of figures -->"
_PACKAGES = "code-agent-sdk claude-agent-sdk openai-codex openai-agents pydantic-ai-slim deepagents"


def setting() -> str:
    """The date, the hardware and the versions."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    versions = [
        f"{name} {found.version}" for name in _PACKAGES.split() for found in metadata.distributions(name=name)
    ]
    return (
        f"{date.today()} on {named[1] if named else platform.machine()}, {cores} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, Linux; Python {platform.python_version()}, "
        + ", ".join(dict.fromkeys(versions))
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):.3g}"


def _figure(samples: Sequence[float], unit: str) -> str:
    text = f"{_number(statistics.median(samples))} {unit}"
    return f"{text} ({_number(min(samples))} to {_number(max(samples))})" if len(samples) > 1 else text


def _ratio(ratio: float) -> str:
    return f"{_number(1 / ratio)}x less" if 0 < ratio < 1 else f"{_number(ratio)}x"


def cells(row: Row) -> list[str]:
    if row.times is not None:
        goal = f"{'at least' if row.times < 1 else 'at most'} {_ratio(row.times)}"
    else:
        goal = "" if row.limit is None else f"at most {_number(row.limit)} {row.unit}"
    return [
        row.label,
        _figure(row.ours, row.unit),
        f"{row.against}: {_figure(row.theirs, row.unit)}" if row.theirs else "",
        _ratio(row.ratio) if row.theirs else "",
        goal,
        {True: "met", False: "**missed**", None: ""}[row.met],
    ]


def write(new: Mapping[str, Any], order: Sequence[str], docs: Path, kept: Path) -> None:
    """Put these results among those in `kept`, and draw the page's figures and chart from them all."""
    known = (json.loads(kept.read_text()) if kept.exists() else {}) | dict(new)
    results = {name: known[name] for name in order if name in known}
    page = docs / "benchmarks.md"
    before, rest = page.read_text().split(START)
    _, after = rest.split(END)
    lines = []
    rows = [Row(**row) for result in results.values() for row in result["rows"]]
    if headlines := [row for row in rows if row.headline]:
        (docs / "benchmarks.svg").write_text(_chart(headlines))
        lines += ["![The headline ratios, which the tables below also give](benchmarks.svg)", ""]
    for group, members in groupby(results, lambda name: name.split(".")[0]):
        names = list(members)
        lines += [f"### {group}", "", str(import_module(f"benchmarks.{group}").__doc__).strip(), ""]
        lines += ["| measured | ours | against | ratio | goal | result |", "| --- " * 6 + "|"]
        for name in names:
            table = [cells(Row(**row)) for row in results[name]["rows"]]
            table += [[f"`{name}`", "", "", "", "", "**failed**"]] * bool(results[name]["error"])
            lines += [f"| {' | '.join(each)} |" for each in table]
        for each in dict.fromkeys(results[name]["setting"] for name in names):
            alike = [name for name in names if results[name]["setting"] == each]
            lines += ["", f"`scripts/bench {group if alike == names else ' '.join(alike)}`, {each}."]
        lines.append("")
    page.write_text("\n".join([before + START, "", *lines, END + after]))
    entries = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    kept.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def _chart(rows: Sequence[Row]) -> str:
    """Bars from 1x on a logarithmic scale, so that twice as slow is as long as twice as fast."""
    gains = [-math.log(row.ratio) for row in rows]
    goals = [-math.log(row.times or 1) for row in rows]
    low, high = min(0, *gains, *goals), max(0.1, *gains, *goals)
    height = 44 + 26 * len(rows)

    def x(gain: float) -> int:
        return round(480 + 260 * (gain - low) / (high - low))

    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 830 {height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="820" y="20" text-anchor="end">Longer to the right is better (logarithmic). '
        "A tick marks the goal; orange is a miss.</text>",
        f'<path d="M{x(0)} 30V{height - 8}" stroke="gray"/>',
    ]
    for index, (row, gain, goal) in enumerate(zip(rows, gains, goals, strict=True)):
        y, label = 36 + 26 * index, escape(f"{row.label}, against {row.against}".replace("`", ""))
        shapes += [
            f'<text x="470" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{x(min(gain, 0))}" y="{y}" width="{abs(x(gain) - x(0))}" height="18" '
            f'fill="{"#0072b2" if row.met else "#e69f00"}"/>',
            f'<path d="M{x(goal)} {y - 2}v22" stroke="black" stroke-width="2"/>',
            f'<text x="{x(max(gain, goal, 0)) + 6}" y="{y + 13}">{_ratio(row.ratio)}</text>',
        ]
    return "\n".join([*shapes, "</svg>\n"])
