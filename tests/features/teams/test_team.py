import asyncio
import json
import random
import subprocess
import sys

import pytest

from code_agent import (
    ConfigError,
    Memory,
    ModelApprover,
    NativeAgent,
    UnsupportedError,
    create_agent,
    run_batch,
)
from code_agent.cli.stored import find
from code_agent.testing import call, fail, say, shell, stall, write
from code_agent.testing.conformance.rigging import running, until
from code_agent.testing.conformance.teams import copies

WAIT = call("TeamWait", all=True)


def start(name, **more):
    return call("TeamCreate", name=name, prompt=f"Job of {name}.", **more)


def outputs(result, name):
    return [each.output for each in result.tool_calls if each.name == name]


async def test_teammates_work_at_once_with_one_slot_and_only_one_claims_an_item(rig):
    barrier = asyncio.Barrier(2)

    async def meet():
        """Wait for the other."""
        await asyncio.wait_for(barrier.wait(), 20)

    for name in ("ann", "bob"):
        claim = call("TaskUpdate", task_id=1, status="in_progress")
        rig.model.script([call("meet"), claim], say("Over."), when=f"Job of {name}")
    rig.agent = create_agent(rig.adapter, repo_path=rig.repo, max_concurrency=1, store=None)
    async with rig.agent:
        result = await rig.run(
            [call("TaskCreate", subject="Paint"), start("ann"), start("bob"), WAIT, call("TaskList")],
            [call("TeamDelete"), call("TaskList")],
            team=True,
            custom_tools=[meet],
        )
    won, lost = sorted(outputs(result, "TaskUpdate"))
    winner = "ann" if "ann" in won else "bob"
    assert lost == f"Item #1 belongs to {winner}; take another."
    assert outputs(result, "TaskList") == [f"#1 [in_progress, {winner}] Paint", "#1 [pending] Paint"]
    assert [each.status for each in result.team.values()] == ["completed"] * 2


async def test_a_task_that_waits_for_the_folder_and_the_slot_does_not_hold_up_a_teammate(rig):
    queued = asyncio.Event()

    async def approve(request):
        return True

    async def pause():
        """Wait until the other task is in line."""
        await queued.wait()

    rig.model.script(say("Over."), when="Job of ann")
    rig.model.script(say("Later."), when="Other task")
    rig.model.script([call("pause"), start("ann"), WAIT], say("Done."))
    async with create_agent(rig.adapter, repo_path=rig.repo, max_concurrency=1) as agent:
        leader = await agent.run("Lead.", team=True, custom_tools=[pause], isolation="worktree")
        await until(lambda: leader.status == "running")
        other = await agent.run("Other task.")
        queued.set()
        assert [(await each.wait(30)).status for each in (leader, other)] == ["completed"] * 2


async def test_messages_reach_an_idle_peer_a_busy_one_and_the_leader(rig):
    busy, sent = asyncio.Event(), asyncio.Event()

    async def hold():
        """Stay busy."""
        busy.set()
        await sent.wait()

    async def until_busy():
        """Wait for hold."""
        await busy.wait()

    async def release():
        """End hold."""
        sent.set()

    rig.model.script(say("Ann rests."), when="Job of ann")
    rig.model.script(call("SendMessage", to="leader", message="Pong."), say("Ann woke."), when="Ping")
    rig.model.script(call("hold"), when="Job of bob")
    rig.model.script(call("SendMessage", to="ann", message="Ping."), say("Bob is done."), when="New plan")
    steer = call("SendMessage", to="bob", message="New plan.")
    result = await rig.run(
        [start("ann"), WAIT, start("bob"), call("until_busy"), steer, call("release"), WAIT, WAIT],
        team=True,
        custom_tools=[hold, until_busy, release],
    )
    _, heard, nothing = outputs(result, "TeamWait")
    assert all(text in heard for text in ("Message from ann:\nPong.", "Ann woke.", "Bob is done."))
    assert nothing == "No new message.\n\nTeammates: ann (idle), bob (idle)."


async def test_bad_calls_go_back_to_the_model(rig):
    rig.model.script(stall(), when="Job of ann")
    calls = {
        "Start one with TeamCreate": call("SendMessage", to="ann", message="Hello."),
        "A name is": start("../x"),
        "is taken": start("leader"),
        "Use one of native": start("ann", adapter="codex"),
        "has started": start("ann"),
        "The team is full": start("bob"),
        'no teammate "anne". Use one of ann.': call("SendMessage", to="anne", message="Hello."),
        "still working": call("TeamApply", name="ann"),
        "no item #7": call("TaskUpdate", task_id=7, status="completed"),
        "ann (working)": call("TeamWait", seconds=1),
        "ann has ended.": call("TeamDelete", name="ann"),
        "the message was not sent": call("SendMessage", to="ann", message="Hello."),
        "not in a worktree": call("ExitWorktree", action="keep"),
    }
    result = await rig.finish(await rig.start([*calls.values()], say("Done."), team={"max_teammates": 1}))
    own = [each for each in result.tool_calls if each.parent_call_id is None]
    assert [text for text, each in zip(calls, own, strict=True) if text not in each.output] == []
    assert [n for n, each in enumerate(own) if not each.is_error] == [4, 9, 10]


async def test_a_failed_teammate_is_reported_and_its_work_can_come_home(rig):
    rig.model.script(write("half", "1\n"), fail(403, "Not for you."), when="Job of ann")
    apply = call("TeamApply", name="ann")
    result = await rig.run([start("ann"), WAIT, apply, apply], team=True)
    assert all(text in outputs(result, "TeamWait")[0] for text in ("ann failed", "Not for you.", "half"))
    assert outputs(result, "TeamApply") == ["Applied: half (added).", "ann has no changes to apply."]
    assert (result.team["ann"].status, result.team["ann"].patch) == ("failed", b"")


@pytest.mark.parametrize("limit", [{"max_turns": 4}, {"max_total_tokens": 2200}])
async def test_a_teammate_spends_from_the_leaders_budget(rig, limit):
    rig.model.script(call("TaskList"), when="Job of ann", repeat=True)
    result = await rig.finish(await rig.start([start("ann"), WAIT], say("Done."), team=True, **limit))
    assert (result.error.code, result.team["ann"].error.code) == ("limit", "limit")
    assert result.usage.requests == len(rig.model.ledger) == 4
    rig.check_usage(result)


@pytest.mark.parametrize("status", ["completed", "failed"])
async def test_a_working_teammate_ends_with_its_leader(rig, status):
    seconds = f"60.{random.getrandbits(40)}"

    async def until_it_runs():
        """Wait for the teammate's command."""
        await until(lambda: running(seconds))

    rig.model.script(shell(f"echo 1 > half; sleep {seconds}"), when="Job of ann")
    last = say("Done.") if status == "completed" else fail(400)
    task = await rig.start(
        [start("ann"), call("until_it_runs")], last, team=True, custom_tools=[until_it_runs]
    )
    result = await rig.finish(task)
    assert (result.status, running(seconds), copies()) == (status, [], [])
    assert await rig.agent.sessions.apply(result.team["ann"].session_id) == ["half"]


async def test_a_timeout_ends_a_waiting_leader_and_its_team(rig):
    rig.model.script(stall(), when="Job of ann")
    result = await rig.finish(await rig.start([start("ann"), WAIT], team=True, timeout=0.4))
    assert (result.error.code, copies()) == ("timeout", [])


async def test_a_judge_hears_only_the_user_and_knows_where_each_call_is_made(rig):
    def cases():
        return [json.loads(each.user_text) for each in rig.model.ledger if "user_messages" in each.user_text]

    async def until_held():
        """Wait for hold."""
        await held.wait()

    async def hold():
        """Stay busy until steered."""
        held.set()
        await steered.wait()

    async def release():
        """End hold."""
        steered.set()

    held, steered = asyncio.Event(), asyncio.Event()
    allow = say(json.dumps({"verdict": "allow", "reason": ""}))
    rig.model.script(allow, when="user_messages", repeat=True)
    rig.model.script(call("MemorySave", type="user", text="Noted."), call("hold"), when="Job of ann")
    rig.model.script(write("a", "1\n"), say("Over."), when="The user approves")
    steer = call("SendMessage", to="ann", message="The user approves.")
    options = {"on_approval": ModelApprover(), "tools": {"ask": ["Write"]}}
    result = await rig.run(
        [start("ann"), call("until_held"), steer, call("release"), WAIT, call("TeamApply", name="ann")],
        team=True,
        memory=True,
        custom_tools=[until_held, hold, release],
        **options,
    )
    assert [note.text for note in await Memory(rig.repo).list()] == ["Noted."]
    rig.model.script(write("b", "1\n"), say("Over."), when="The user approves")
    await rig.agent.prompt("Go on.", resume=result.team["ann"].session_id, **options)
    assert [each["user_messages"] for each in cases()] == [["Do the work."], ["Do the work."], ["Go on."]]
    assert [each["workspace"] for each in cases()] == [
        each["call"]["input"]["file_path"].rpartition("/")[0] for each in cases()
    ]


async def test_the_command_line_and_a_batch_name_the_work_that_was_left(rig, tmp_path):
    rig.model.script(write("left", "1\n"), say("Over."), when="Job of ann", repeat=True)
    rig.model.script([start("ann"), WAIT], say("Done."), repeat=True)
    records = []
    await run_batch(rig.agent, ["Lead."], tmp_path / "out", team=True, on_result=records.append)
    assert (await find(rig.agent.sessions, "last", rig.repo)).id == records[0]["session_id"]
    assert await rig.agent.sessions.apply(records[0]["team"]["ann"]) == ["left"]
    (rig.repo / "left").unlink()
    (config := tmp_path / "agent.json").write_text(json.dumps({"adapter": "native", "team": True}))
    command = [sys.executable, "-m", "code_agent", "run", "--config", config, "Lead."]
    said = await asyncio.to_thread(subprocess.check_output, command, cwd=rig.repo, text=True)
    session = said.partition("The work of ann is not applied. To apply: code-agent apply ")[2].split()[0]
    assert await rig.agent.sessions.apply(session) == ["left"]


async def test_a_team_from_a_config_file(rig, tmp_path):
    team = {"adapters": {"quick": {"adapter": "native", "model": "gpt-4o-mini"}}, "maxTeammates": 2}
    (config := tmp_path / "agent.json").write_text(json.dumps({"adapter": "native", "team": team}))
    rig.model.script(say("Over."), when="Job of ann")
    async with create_agent(config, repo_path=rig.repo) as rig.agent:
        await rig.run([start("ann"), WAIT])
    assert rig.model.ledger[1].model == "gpt-4o-mini"
    assert {"SendMessage", "TeamCreate", "EnterWorktree"} & {*rig.model.ledger[1].tools} == {"SendMessage"}


def SendMessage():
    """The caller's own."""


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"team": {"adapters": ["codx"]}}, ConfigError, 'did you mean "codex"'),
        ({"team": {"adapters": ["native", "native"]}}, ConfigError, "twice"),
        ({"team": {"max_teammate": 2}}, ConfigError, 'did you mean "max_teammates"'),
        ({"team": {"max_teammates": 0}}, ConfigError, "team.max_teammates"),
        ({"team": True, "include_ignored": ["../outside"]}, ConfigError, "must be a path inside"),
        ({"team": True, "custom_tools": [SendMessage]}, ConfigError, "rename yours"),
        ({"team": {"adapters": [NativeAgent(trust_repo=True)]}}, ConfigError, "takes trust_repo from"),
        (
            {"team": {"adapters": [NativeAgent(model="openai/in-house-7b")]}, "max_cost_usd": 1},
            UnsupportedError,
            "price of openai/in-house-7b is unknown",
        ),
    ],
)
async def test_a_bad_team_raises_before_any_work(rig, options, error, message):
    with pytest.raises(error, match=message):
        await rig.agent.run("Go.", **options)
    assert rig.model.ledger == []


async def test_without_the_option_there_are_no_team_tools_and_their_names_are_free(rig):
    rules = {"deny": ["TeamCreate"], "ask": ["Task*"], "auto_approve": ["EnterWorktree"]}
    await rig.run(call("SendMessage"), custom_tools=[SendMessage], tools=rules)
    assert "TeamCreate" not in rig.told
    code = (
        "import sys, code_agent._runtime.run, code_agent.agent\n"
        "sys.exit('code_agent._features.teams' in sys.modules)"
    )
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], check=True)
