"""Handoff and failover between the real vendors, and stores that misbehave."""

import asyncio
import errno
import json
from itertools import permutations

import pytest

from code_agent import ConfigError, UnsupportedError, create_agent
from code_agent.sessions.store import MemoryStore
from code_agent.testing import ScriptedModel, call, edit, fail, say, shell, stall, write
from code_agent.testing.conformance.rigging import replay, tree

ADAPTERS = ["claude", "codex", "native"]
QUOTA = fail(429, code="quota")


@pytest.fixture
def repo(scripted_model, tmp_path):
    (folder := tmp_path.resolve() / "repo").mkdir()
    (folder / "app.py").write_text("x = 1\n")
    return folder


@pytest.fixture
def first(scripted_model):
    return scripted_model


@pytest.fixture
def second():
    with ScriptedModel() as model:
        yield model


def entry(name, server, **more):
    url = server.url if name == "claude" else f"{server.url}/v1"
    return {"adapter": name, "base_url": url, "api_key": f"sk-made-up-for-{name}", **more}


async def finish(agent, prompt="The goal.", **options):
    task = await agent.run(prompt, **options)
    return await task.wait(60), [event async for event in task.stream]


def switches(events):
    return [event.detail for event in events if event.type == "status" and event.phase == "switching"]


@pytest.mark.parametrize(("one", "other"), list(permutations(ADAPTERS, 2)))
async def test_a_session_continues_on_another_adapter_and_back(repo, first, second, one, other):
    first.script(
        shell("echo found-$((6*7))"), edit("app.py", "x = 1", "x = 2"), say("Half done."), say("Ok.")
    )
    second.script(shell("echo found-$((7*8)); echo 1 > made"), say("All done."))
    async with (
        create_agent(entry(one, first), repo_path=repo) as here,
        create_agent(entry(other, second), repo_path=repo) as there,
    ):
        id = (await here.prompt("The goal.")).session_id
        away = await there.prompt("Now the rest.", resume=id)
        back = await here.prompt("Check it.", resume=id)
    assert [(it.status, it.session_id, it.adapter) for it in (away, back)] == [
        *(("completed", id, other), ("completed", id, one))
    ]
    assert ([file.path for file in away.files], back.files) == (["made"], [])
    earlier = ["The goal.", "found-42", "+x = 2", "Half done.", "Now the rest."]
    assert [second.ledger[0].text.count(text) for text in earlier] == [1] * 5
    later = [*earlier, "found-56", "+++ b/made", "All done.", "Check it."]
    assert [first.ledger[-1].text.count(text) for text in later] == [1] * 9


@pytest.mark.parametrize(("one", "other"), list(zip(ADAPTERS, ADAPTERS[1:] + ADAPTERS[:1], strict=True)))
async def test_failover_in_mid_work_has_one_diff_policy_and_budget(repo, first, second, one, other):
    start = tree(repo)
    first.script(edit("app.py", "x = 1", "x = 2"), QUOTA)
    second.script(shell("touch no"), edit("app.py", "x = 2", "x = 3"), write("made", "1\n"), stall())
    chain = [entry(one, first, tools={"deny": ["Bash(touch:*)"]}), entry(other, second)]
    async with create_agent(chain, repo_path=repo) as agent:
        result, events = await finish(agent, max_turns=4)
    assert (switches(events), result.adapter) == ([other], other)
    assert [event.code for event in events if event.type == "error"] == ["quota", "limit"]
    assert [second.ledger[0].text.count(text) for text in ("The goal.", "+x = 2")] == [1, 1]
    assert {request.api_key for request in second.ledger} == {f"sk-made-up-for-{other}"}
    assert [file.path for file in result.files] == ["app.py", "made"]
    assert "-x = 1\n+x = 3\n" in result.diff and replay(start, result.patch) == tree(repo)
    assert [each.input["command"] for each in result.denials] == ["touch no"]
    billed = [request.usage for request in (*first.ledger, *second.ledger[:3])]
    for name in ("input_tokens", "cached_input_tokens", "output_tokens"):
        assert getattr(result.usage, name) == sum(getattr(usage, name) for usage in billed)


@pytest.mark.parametrize(
    ("fault", "code", "goes_on"),
    [
        (fail(401), "auth", True),
        (fail(429, retry_after=0), "rate_limit", True),
        (fail(529, retry_after=0), "unavailable", True),
        (fail(400), "bad_request", False),
        (fail(400, code="context_overflow"), "context_overflow", False),
    ],
)
async def test_only_a_vendors_own_fault_moves_on(repo, first, second, fault, code, goes_on):
    first.script(fault, repeat=True)
    second.script(say("Done."))
    async with create_agent([entry("native", first), entry("native", second)], repo_path=repo) as agent:
        result, events = await finish(agent)
    assert [event.code for event in events if event.type == "error"][-1] == code
    assert (result.status == "completed", len(switches(events)), len(second.ledger)) == (goes_on,) * 3


# The native loop starts no tool until its reply is whole.
@pytest.mark.parametrize("one", ["claude", "codex"])
async def test_a_running_tool_ends_before_the_switch(repo, first, second, one):
    async def migrate() -> str:
        """Take a while."""
        await asyncio.sleep(1.5)
        return f"migrated with {len(second.ledger)} requests made"

    first.script([call("migrate"), say("Meanwhile."), stall(0.5), QUOTA], QUOTA, QUOTA)
    second.script(say("Done."))
    async with create_agent([entry(one, first), entry("native", second)], repo_path=repo) as agent:
        result, _ = await finish(agent, custom_tools=[migrate])
    assert result.status == "completed"
    assert [each.output for each in result.tool_calls] == ["migrated with 0 requests made"]
    assert "migrated with 0" in second.ledger[0].text


@pytest.mark.parametrize("form", ["keys beside the list", "a list of files"])
async def test_the_last_adapters_failure_is_the_result(repo, first, second, tmp_path, form):
    first.script(write("kept", "1\n"), QUOTA)
    second.script(shell("touch no"), fail(401, "The second key is bad."))
    one, other = entry("native", first, model="gpt-5"), entry("native", second, model="gpt-5-mini")
    rules = {"tools": {"deny": ["Bash(touch:*)"]}}
    files = {"chain": {"adapter": [one, other], **rules}, "one": one, "other": other | rules}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    choice = tmp_path / "chain.json" if "keys" in form else [tmp_path / "one.json", tmp_path / "other.json"]
    async with create_agent(choice, repo_path=repo) as agent:
        result, events = await finish(agent)
    assert (result.error.code, "The second key is bad" in result.error.message) == ("auth", True)
    assert ([file.path for file in result.files], len(switches(events))) == (["kept"], 1)
    assert [model.ledger[0].model for model in (first, second)] == ["gpt-5", "gpt-5-mini"]


@pytest.mark.parametrize(
    ("chain", "options", "cause"),
    [
        ([], {}, "chain is empty"),
        (["native", "codx"], {}, 'did you mean "codex"'),
        (["native", {"adapter": "codex", "modle": "x"}], {}, 'did you mean "model"'),
        (["native", {"adapter": "claude", "binary": "/absent/claude"}], {}, "/absent/claude"),
        (["native", {"adapter": "codex", "model": "in-house-7b"}], {"max_cost_usd": 1}, "in-house-7b"),
        (["native", {"adapter": "codex", "permission_mode": "permissive"}], {}, "differ in permission_mode"),
        (["native", {"adapter": "codex", "tools": {"auto_approve": ["Edit"]}}], {}, "tools.auto_approve"),
        (["native", "codex"], {"model": "gpt-5"}, "its own model"),
        (["native", "claude"], {"api_key": "sk-whose-is-this"}, "its own api_key"),
    ],
)
async def test_a_whole_chain_is_checked_before_any_work(repo, first, chain, options, cause):
    with pytest.raises((ConfigError, UnsupportedError), match=cause):
        await create_agent(chain).run("The goal.", repo_path=repo, **options)
    assert first.ledger == []


@pytest.mark.parametrize("chain", [["claude"], ["claude", "native"]], ids=str)
async def test_picking_an_adapter_does_not_give_it_a_key_from_beside_the_chain(repo, first, chain):
    first.script(say("Done."))
    async with create_agent({"adapter": chain, "api_key": "sk-ant-made-up"}, adapter="native") as agent:
        await agent.prompt("The goal.", repo_path=repo)
    assert first.ledger[0].api_key == first.env["OPENAI_API_KEY"]


class Unreliable(MemoryStore):
    delay, full = 0, False

    async def save(self, session, messages):
        await asyncio.sleep(self.delay)
        if self.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        await super().save(session, messages)


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_a_slow_store_has_everything_by_the_last_event(repo, first, adapter):
    (store := Unreliable()).delay = 0.3
    first.script(shell("echo found-$((6*7))"), say("Half done."), say("Done."))
    async with create_agent(adapter, repo_path=repo, store=store) as agent:
        task = await agent.run("The goal.")
        async for event in task.stream:
            if event.type == "status" and event.phase == "completed":
                result = await agent.prompt("Go on.", resume=task.session_id)
    assert result.text == "Done."
    assert [first.ledger[-1].text.count(text) for text in ("The goal.", "found-42", "Half done.")] == [1] * 3


async def test_a_store_that_fails_fails_the_task_and_keeps_what_it_had(repo, first):
    store = Unreliable()

    def fill_the_disk() -> str:
        """Leave no room."""
        store.full = True
        return "filled"

    first.script(say("One."))
    async with create_agent("native", repo_path=repo, store=store) as agent:
        id = (await agent.prompt("The goal.")).session_id
        saved = await agent.sessions.messages(id)
        first.script(write("kept", "1\n"), call("fill_the_disk"), stall(), when="Fill it.")
        result, _ = await finish(agent, "Fill it.", resume=id, custom_tools=[fill_the_disk])
        assert (result.status, "No space left" in result.error.message) == ("failed", True)
        assert [file.path for file in result.files] == ["kept"]
        assert (await agent.sessions.messages(id))[: len(saved)] == saved
        store.full = False
        first.script(say("Three."), when="Go on.")
        assert (await agent.prompt("Go on.", resume=id)).text == "Three."
    assert "One." in first.ledger[-1].text


@pytest.mark.parametrize(("one", "other"), [*zip(ADAPTERS, ADAPTERS, strict=True), ("native", "claude")])
async def test_after_an_undo_the_model_is_told_of_it(repo, first, one, other):
    start = tree(repo)
    first.script(shell("echo x = 2 > app.py"), say("One."), say("Two."))
    async with create_agent(one, repo_path=repo) as agent, create_agent(other, repo_path=repo) as later:
        id = (await agent.prompt("The goal.")).session_id
        assert (await agent.sessions.undo(id), tree(repo)) == (["app.py"], start)
        result = await later.prompt("Try another way.", resume=id)
        assert (result.text, result.files, await later.sessions.undo(id)) == ("Two.", [], [])
    told = first.ledger[-1].user_text
    assert "| app.py" in told.partition("the user undid")[2] and "+x = 2" not in told
