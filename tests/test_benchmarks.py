"""The benchmarks run and report. Nothing here judges a time."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent


def test_chosen_benchmarks_give_their_rows():
    command = [sys.executable, "-m", "benchmarks", "--quick", "tools.gate", "sessions.listing"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if line.startswith("  ")]
    assert [row.split()[0] for row in rows] == ["200", "200", "listing"]
    assert all(row.endswith(("met", "**missed**")) for row in rows)


def test_writing_one_benchmark_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report

    def write(name, ours, error=""):
        row = {"label": name, "unit": "ms", "ours": ours, "against": "<peer>", "theirs": [8], "times": 0.5}
        result = {"rows": [row | {"headline": True}], "error": error, "setting": "today"}
        report.write({name: result}, ["repo.diff", "repo.grep"], tmp_path, tmp_path / "results.json")

    page = tmp_path / "benchmarks.md"
    page.write_text(f"Before\n{report.START}\n{report.END}\nAfter\n")
    write("repo.diff", [1, 2, 9])
    write("repo.grep", [777])
    write("repo.grep", [16], error="It broke.")

    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "777" not in text
    assert "| repo.diff | 2 ms (1 to 9) | <peer>: 8 ms | 4x less | at least 2x less | met |" in text
    assert "| 2x | at least 2x less | **missed** |" in text and "**failed**" in text
    assert len(ElementTree.parse(tmp_path / "benchmarks.svg").findall("{*}rect")) == 3
