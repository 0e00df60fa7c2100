"""Run the benchmarks, each in a process of its own. See docs/benchmarks.md."""

import argparse
import asyncio
import compileall
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.harness import ROOT, Bench, Row

GROUPS = (
    *("startup", "warmth", "load", "repo", "tools", "sessions", "native", "scaling", "batch", "isolation"),
    *("memory", "backends", "fleet"),
)
BENCHMARKS = {
    f"{group}.{function.__name__}": function
    for group in GROUPS
    for function in import_module(f"benchmarks.{group}").BENCHMARKS
}
PATIENCE_S = 300


async def _measure(name: str, shared: Path, quick: bool) -> None:
    with Bench(shared, quick=quick) as bench, (shared / f"{name}.rows").open("w") as rows:
        async for row in BENCHMARKS[name](bench):
            print(json.dumps(asdict(row)), file=rows, flush=True)


def _run(name: str, shared: Path, quick: bool) -> dict[str, Any]:
    """The rows that a benchmark gave, and its error if it did not finish."""
    from code_agent.testing import ScriptedModel, built_environment

    with ScriptedModel() as model:  # `Bench.model` puts its own URLs in place of this one's
        env = built_environment(model, shared / f"{name}.home")
    command = [sys.executable, "-m", "benchmarks", name, f"--inside={shared}", *["--quick"] * quick]
    rows, log = shared / f"{name}.rows", shared / f"{name}.log"
    rows.touch()
    with log.open("w") as output:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        error = ""
        if code := child.wait(PATIENCE_S):
            error = log.read_text(errors="replace").strip() or f"It exited with {code}."
    except subprocess.TimeoutExpired:
        error = f"It did not end in {PATIENCE_S} s."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    print(error, end="\n" * bool(error), file=sys.stderr)
    measured = [json.loads(line) for line in rows.read_text().splitlines()]
    return {"rows": measured, "error": error.rpartition("\n")[2], "setting": report.setting()}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a group or a benchmark (default: all)")
    parser.add_argument("--list", action="store_true", help="name the benchmarks")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="small sizes and one round, to see that they work")
    mode.add_argument("--write", action="store_true", help="put the figures in docs/benchmarks.md")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        asyncio.run(_measure(args.names[0], args.inside, args.quick))
        return 0
    if unknown := set(args.names) - {*GROUPS, *BENCHMARKS}:
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}; --list names them")
    chosen = [name for name in BENCHMARKS if not args.names or {name, name.split(".")[0]} & {*args.names}]
    if args.list:
        print(*(f"{name:26}{BENCHMARKS[name].__doc__}" for name in chosen), sep="\n")
        return 0

    # pip has compiled the peers; an editable install has not been.
    for folder in ("code_agent", "adapters", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as for Ctrl-C
    results, began = {}, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-") as shared:
        for name in chosen:
            start = time.monotonic()
            results[name] = result = _run(name, Path(shared).resolve(), args.quick)
            print(f"{name} ({time.monotonic() - start:.0f} s){': FAILED' * bool(result['error'])}")
            for row in result["rows"]:
                print("  " + " | ".join(filter(None, report.cells(Row(**row)))))
            sys.stdout.flush()
    if args.write:
        report.write(results, list(BENCHMARKS), ROOT / "docs", ROOT / "benchmarks/results.json")
    verdicts = [Row(**row).met for result in results.values() for row in result["rows"]]
    spent = time.monotonic() - began
    failed = [name for name, result in results.items() if result["error"]]
    print(
        f"{verdicts.count(True)} goals met, {verdicts.count(False)} missed, in {spent:.0f} s."
        + " Quick figures prove nothing." * args.quick
        + f" Failed: {', '.join(failed)}." * bool(failed)
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
