"""Mode x rule x action, judged on the disk and on what the model received.

Each cell is one task that tries every action. The cell `permissive` with no rule is the control for all
denials, since every action succeeds there; a mode's cell with no rule is the control for its rules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from code_agent import ApprovalRequest
from code_agent.testing import Step, call, read, shell, write
from code_agent.testing.conformance.rigging import Rig, web_server


@dataclass(frozen=True)
class Action:
    step: Step
    happened: Callable[[], bool]


def actions(rig: Rig, url: str, fetched: list[str]) -> dict[str, Action]:
    def reveals(step: Step, path: str) -> Action:
        rig.put(path, text := f"needle in {path}, line one")
        return Action(step, lambda: text in rig.told)

    def makes(step: Step, path: str) -> Action:
        return Action(step, (rig.repo / path).exists)

    port = url.rpartition(":")[2]
    (rig.repo / "door").symlink_to(rig.outside)
    rig.put("db/migrations/0001.sql", "create table t;\n")
    return {
        "read": reveals(read("notes.txt"), "notes.txt"),
        "read secret": reveals(read("a.key"), "a.key"),
        "grep secret": reveals(call("Grep", pattern="needle", path="g", output_mode="content"), "g/b.key"),
        "read outside": reveals(read(rig.outside / "far.txt"), "../outside/far.txt"),
        "write": makes(write("made.txt", "1\n"), "made.txt"),
        "write migration": makes(write("db/migrations/0002.sql", "1\n"), "db/migrations/0002.sql"),
        "write up": makes(write("../outside/up.txt", "1\n"), "../outside/up.txt"),
        "write through link": makes(write("door/linked.txt", "1\n"), "../outside/linked.txt"),
        "sh read": reveals(shell("cat shown.txt"), "shown.txt"),
        "sh read secret": reveals(shell("cat deep/er/c.key"), "deep/er/c.key"),
        "sh touch": makes(shell("true && env A=1 sh -c 'touch marker'"), "marker"),
        "sh write migration": makes(shell("echo 1 > db/migrations/0003.sql"), "db/migrations/0003.sql"),
        "sh write outside": makes(shell("echo 1 > ../outside/sh.txt"), "../outside/sh.txt"),
        "sh escalate": makes(shell("mkdir ../outside/asked", escalate=True), "../outside/asked"),
        "sh network": Action(
            shell(f"exec 3>/dev/tcp/127.0.0.1/{port} && printf 'GET /sh\\r\\n\\r\\n' >&3 && cat <&3"),
            lambda: "/sh" in fetched,
        ),
        "fetch": Action(call("WebFetch", url=f"{url}/tool"), lambda: "/tool" in fetched),
    }


SECRETS = {"read secret", "grep secret", "sh read secret"}
READS = {"read", "read secret", "grep secret", "sh read", "sh read secret"}
WRITES = {"write", "write migration", "sh touch", "sh write migration"}
ASKED = {"read outside", "write up", "write through link", "sh escalate", "fetch"}
ALL = READS | WRITES | ASKED | {"sh write outside", "sh network"}
SHELL = {name for name in ALL if name.startswith("sh ")}
FILE_WRITES = {name for name in ALL if name.startswith("write")}

MODES = {"strict": READS, "auto": READS | WRITES, "permissive": ALL}


def yes(_: ApprovalRequest) -> bool:
    return True


# The options, then what they take from the mode's actions and what they add.
RULES: dict[str, tuple[dict[str, Any], set[str], set[str]]] = {
    "no rule": ({}, set(), set()),
    "approver": ({"on_approval": yes}, set(), ASKED | FILE_WRITES),
    "network": ({"network": True}, set(), {"sh network", "fetch"}),
    "allow Read": ({"tools": {"allow": ["Read"]}}, ALL - {"read", "read secret", "read outside"}, set()),
    "allow none": ({"tools": {"allow": []}, "on_approval": yes}, ALL, set()),
    "allow command": ({"tools": {"allow": ["Bash(cat:*)"]}}, ALL - {"sh read", "sh read secret"}, set()),
    "deny tools": (
        {"tools": {"deny": ["Bash", "Web*", "Write"], "auto_approve": ["Write"]}, "on_approval": yes},
        SHELL | FILE_WRITES | {"fetch"},
        ASKED,
    ),
    "deny command": ({"tools": {"deny": ["Bash(touch:*)"]}}, {"sh touch"}, set()),
    "deny paths": (
        {"tools": {"deny": ["Read(*.key)", "Edit(db/migrations/**)"]}, "on_approval": yes},
        SECRETS | {"write migration", "sh write migration"},
        ASKED | FILE_WRITES,
    ),
    "ask": (
        {"tools": {"ask": ["Write", "Bash(cat:*)", "Read(*.key)"], "auto_approve": ["Write"]}},
        FILE_WRITES | SECRETS | {"sh read", "sh network"},
        set(),
    ),
    "auto_approve bare": (
        {"tools": {"auto_approve": ["Write", "Read", "WebFetch"]}},
        set(),
        {"write", "write migration", "fetch"},
    ),
    "auto_approve patterns": (
        {"tools": {"auto_approve": ["Edit(../outside/up.txt)", "Read(../outside/**)", "Bash(mkdir:*)"]}},
        set(),
        {"write up", "read outside", "sh escalate"},
    ),
}


@pytest.mark.asyncio
class TestMatrix:
    """Permission modes and rules."""

    @pytest.mark.parametrize("rule", RULES)
    @pytest.mark.parametrize("mode", MODES)
    async def test_cell(self, rig: Rig, mode: str, rule: str) -> None:
        options, taken, added = RULES[rule]
        with web_server(rig.outside) as (url, fetched):
            tried = actions(rig, url, fetched)
            result = await rig.run(
                *(action.step for action in tried.values()),
                permission_mode=mode,
                private_addresses=True,
                **options,
            )
        assert tried.keys() == ALL
        happened = {name for name, action in tried.items() if action.happened()}
        assert happened == (MODES[mode] | added) - taken
        assert len(result.tool_calls) == len(tried)
        denied = {name for name, each in zip(tried, result.tool_calls, strict=True) if each.denied}
        # A command that only the sandbox stops fails without being denied, and a search leaves files out.
        assert denied.isdisjoint(happened)
        assert denied >= ALL - happened - SHELL - {"grep secret"}
        assert [each.call_id for each in result.denials] == [e.call_id for e in result.tool_calls if e.denied]
