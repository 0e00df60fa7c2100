import argparse
import json

import pytest

from code_agent import ConfigError
from code_agent.cli.commands import memory as command


def test_every_action(repo, tmp_path, monkeypatch, capfd):
    def run(*words):
        command.add_arguments(parser := argparse.ArgumentParser())
        assert command.main(parser.parse_args(words)) == 0
        return capfd.readouterr().out

    def rows(*words):
        return [json.loads(line) for line in run("--json", *words).splitlines()]

    monkeypatch.chdir(repo)
    assert run() == ""
    run("add", "Tabs \x1b[2J\nalways", "--type", "feedback")
    assert run().endswith("feedback   Tabs \\x1b[2J\\nalways\n")
    assert [rows("add", "端口 5433")[0]["id"] for _ in range(2)] == [2, 3]
    assert [row["id"] for row in rows("search", "端口", "--limit", "1")] == [3]
    assert [row["id"] for row in rows("list", "--type", "feedback")] == [1]
    assert run("organise").startswith("merged into 3: 2 ")
    assert [(row["id"], row["stale"]) for row in rows("organise", "--older-than", "0s")] == [(3, True)]
    assert [row["id"] for row in rows("list", "--stale")] == [3]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="no note 1"):
        run("forget", "1")
    assert run("--repo", str(repo), "forget", "1", "3").count("forgot") == 2
    assert rows("list", "--repo", str(repo)) == []
