"""Long results, compaction and repetition in the native loop."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent import ConfigError, NativeAgent, create_agent
from code_agent.testing import Usage, call, fail, read, say, shell, think, write
from code_agent_native import compaction
from code_agent_native.history import History, tokens, weight
from code_agent_native.items import kind, user_message
from code_agent_native.prompt import SUMMARY_PROMPT
from code_agent_native.spilling import shorten

SUMMARY = "Write the notes now"
OVERFLOW = fail(400, code="context_overflow")
both_wires = pytest.mark.parametrize("model", ["gpt-5.5", "openai-compat/qwen3"])


@pytest.fixture
def events():
    return []


@pytest.fixture
def run(scripted_model, tmp_path, events):
    async def run(prompt="Mend the gate", **arguments):
        async with create_agent(NativeAgent(**arguments)) as agent:
            return await agent.prompt(
                prompt, repo_path=tmp_path, permission_mode="permissive", on_event=events.append
            )

    return run


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Replies that each read about 1,000 new tokens, on a server that reports no usage."""
    monkeypatch.setattr("code_agent.testing.reply._usage", lambda request, number: Usage(0, 0, 1))

    def reads(count):
        for n in range(count):
            (tmp_path / f"{n}.txt").write_text(f"file-{n}-starts\n" + f"{n:<70}.\n" * 50)
        return [[think("Hm"), read(f"{n}.txt")] for n in range(count)]

    return reads


def summaries(model):
    return [each for each in model.ledger if each.system == SUMMARY_PROMPT]


def steps(model):
    return [each for each in model.ledger if each.system != SUMMARY_PROMPT]


def compactions(events):
    return [each.detail for each in events if each.type == "status" and each.phase == "compacting"]


async def test_a_long_result_can_be_paged_through(run, scripted_model):
    def next_page(event):
        # A reply cannot be scripted before the file has its name, so a hook points Read at it.
        path = re.search(r"are in (\S+)", scripted_model.ledger[1].tool_results[0])[1]
        changed = event["tool_input"] | {"file_path": path}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": changed}}

    pages = [call("Read", file_path="result", offset=offset) for offset in (1000, 2000)]
    scripted_model.script(shell("seq 2000"), *pages, say("Done"))
    hooks = {"PreToolUse": [{"matcher": "Read", "hooks": [next_page]}]}
    await run(max_result_tokens=200, vendor={"native": {"hooks": hooks}})
    shown, middle, last = scripted_model.ledger[-1].tool_results
    assert shown.startswith("1\n2\n") and "\n2000\n" in shown and "\n1000\n" not in shown
    assert middle.startswith("  1000\t1000\n") and tokens(middle) < 220
    *_, number, offset = re.findall(r"\d+", middle)
    assert int(offset) == int(number) + 1 and last.startswith("  2000\t2000")


def test_a_spilled_line_is_folded_so_that_read_shows_all_of_it(tmp_path):
    text = "".join(f"{n}語," for n in range(5000))
    assert tokens(shorten("lookup", text, 1000, tmp_path)) < 700
    [file] = tmp_path.iterdir()
    lines = file.read_text().splitlines()
    assert "".join(lines) == text and max(map(len, lines)) == 2000


@pytest.mark.parametrize("folder", [None, "gone"])
def test_with_nowhere_to_spill_a_result_is_cut(folder, tmp_path):
    assert "ask for less" in shorten("lookup", "word " * 9000, 1000, folder and tmp_path / folder)


def test_the_estimate_knows_cjk_and_follows_the_server():
    assert (tokens("word" * 100), tokens("日本語。" * 100)) == (100, 400)
    history = History("word" * 1000)
    history.correct(1500)
    history.add(user_message("word" * 996))
    assert history.size == 3000
    history.correct(0)
    assert history.size == 3000
    history.correct(10)
    assert history.size == 1000


@both_wires
async def test_compaction_keeps_the_prompt_the_notes_and_whole_recent_steps(
    model, run, reads, scripted_model, events
):
    scripted_model.script(*reads(30), say("Done"))
    scripted_model.script(say("The hinge is rusty."), when=SUMMARY, repeat=True)
    result = await run(model=model, context_window=16_000, compaction={"keep_messages": 2})
    first, second, *_ = summaries(scripted_model)
    assert "file-0-starts" in first.text and not first.tools and "The hinge is rusty." in second.text
    after = scripted_model.ledger[scripted_model.ledger.index(first) + 1]
    assert after.user_text.startswith("Mend the gate") and "The hinge is rusty." in after.user_text
    assert len(after.tool_results) == 2 and "file-0-starts" not in after.text
    assert max(tokens(each.text) for each in scripted_model.ledger) < 0.8 * 16_000
    assert len(compactions(events)) == len(summaries(scripted_model))
    assert (result.text, result.usage.output_tokens) == ("Done", len(scripted_model.ledger))
    assert "".join(each.content for each in events if each.type == "token") == "Done"


async def test_reported_usage_alone_can_call_for_compaction(run, reads, scripted_model, monkeypatch):
    scripted_model.script(*reads(3), say("Done"))
    monkeypatch.setattr("code_agent.testing.reply._usage", lambda request, n: Usage(90_000 * (n == 3), 0, 1))
    scripted_model.script(say("Notes"), when=SUMMARY)
    await run(context_window=100_000, compaction={"threshold": 0.5, "model": "gpt-5-mini"})
    assert [each.model for each in summaries(scripted_model)] == ["gpt-5-mini"]


@pytest.mark.parametrize("reply", [fail(400), OVERFLOW, say(" ")], ids=["error", "overflow", "empty"])
async def test_a_failed_summary_truncates(reply, run, reads, scripted_model, events):
    scripted_model.script(*reads(14), say("Done"))
    scripted_model.script(reply, when=SUMMARY, repeat=True)
    assert (await run(context_window=16_000)).text == "Done"
    assert "truncating" in compactions(events)[1]
    last = scripted_model.ledger[-1]
    assert "cut to this excerpt" in last.user_text and "file-13-starts" in last.tool_results[-1]


async def test_an_overflow_is_recovered_from_and_remembered(run, reads, scripted_model):
    replies = reads(30)
    scripted_model.script(*replies[:12], OVERFLOW, *replies[12:], say("Done"))
    scripted_model.script(say("Notes"), when=SUMMARY, repeat=True)
    result = await run()
    assert (result.text, len(result.tool_calls)) == ("Done", 30)
    sizes = [len(each.text) for each in steps(scripted_model)]
    assert max(sizes[13:]) < sizes[12]


@pytest.mark.parametrize("count", [0, 12])
async def test_an_overflow_with_nothing_left_to_cut_fails(count, run, reads, scripted_model):
    scripted_model.script(*reads(count), *[OVERFLOW] * 20)
    scripted_model.script(say("Notes"), when=SUMMARY, repeat=True)
    assert (await run()).error.code == "context_overflow"
    assert len(steps(scripted_model)) - count <= (6 if count else 1)
    assert scripted_model.ledger[-1].user_text.startswith("Mend the gate")


async def test_results_that_overflow_together_are_each_cut(run, reads, scripted_model):
    scripted_model.script([reply[1] for reply in reads(20)], say("Done"))
    await run(context_window=16_000)
    _, last = scripted_model.ledger
    assert all(f"file-{n}-starts" in last.tool_results[n] for n in range(20)) and tokens(last.text) < 12_800


async def test_a_prompt_past_the_threshold_costs_no_summary_at_each_step(run, reads, scripted_model):
    scripted_model.script(*reads(4), say("Done"))
    assert (await run("word " * 60_000, context_window=64_000)).text == "Done"
    assert not summaries(scripted_model)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 3000), max_size=3), max_size=8), st.integers(1, 5), st.integers(0, 3000)
)
def test_no_cut_parts_a_call_from_its_result_or_its_reasoning(messages, keep, room):
    items = [prompt := user_message("Go")]
    for number, sizes in enumerate(messages):
        ids = [f"{number}.{n}" for n in range(len(sizes))]
        items += [{"type": "reasoning", "summary": []} if sizes else user_message("More")]
        items += [{"type": "function_call", "call_id": each, "name": "A", "arguments": "{}"} for each in ids]
        items += [
            {"type": "function_call_output", "call_id": each, "output": "x" * size}
            for each, size in zip(ids, sizes, strict=True)
        ]
    old, recent = compaction._split(items, {id(prompt)}, keep, room)
    assert [each.get("call_id") for each in old + recent] == [each.get("call_id") for each in items]
    assert not recent or kind(recent[0]) in ("user", "reasoning")
    assert sum(weight(each) for each in recent if each is not prompt) <= room


@pytest.mark.parametrize("cycle", [[read("a")], [read("a"), call("Nope"), write("b", "b")]], ids=len)
async def test_repeated_calls_are_corrected_once(cycle, run, scripted_model, tmp_path):
    (tmp_path / "b").touch()
    scripted_model.script(*cycle, repeat=True)
    result = await run()
    assert result.error.code == "limit" and "max_repeats" in result.error.message
    told = ["You keep repeating" in each.user_text for each in scripted_model.ledger]
    assert told == [False] * 5 * len(cycle) + [True] * 5 * len(cycle)


@pytest.mark.parametrize(("step", "limit"), [(shell("echo >> log; wc -l log"), 2), (read("a"), 0)])
async def test_polling_and_allowed_repeats_go_on(step, limit, run, scripted_model):
    scripted_model.script(*[[say("Checking."), step]] * 12, say("Done"))
    assert (await run(max_repeats=limit)).text == "Done"
    assert scripted_model.ledger[-1].user_text == "Mend the gate"


@pytest.mark.parametrize("speak", [say, think])
async def test_repeated_text_is_broken_off_and_corrected_once(speak, run, scripted_model, events):
    stuck = [speak("Well. " + "Let me check the file again. " * 2000, chunks=500), write("never", "")]
    scripted_model.script(stuck, say("Done"), stuck, stuck)
    result = await run()
    assert (result.text, result.tool_calls) == ("Done", [])
    assert "You keep repeating the same text" in scripted_model.ledger[1].user_text
    spoken = [each for each in events if each.type in ("token", "reasoning")]
    [retry] = (each for each in events if each.type == "status" and each.phase == "retrying")
    assert retry.message_id == spoken[0].message_id and sum(len(each.content) for each in spoken) < 11_000
    assert (await run()).error.code == "limit"


async def test_tables_and_padding_are_not_repetition(run, scripted_model):
    text = "".join(f"| row {n} | the same words in each row |\n" for n in range(900)) + "0, " * 9000
    scripted_model.script(say(text, chunks=300))
    assert (await run()).text == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compaction": {"treshold": 0.5}}, 'did you mean "threshold"'),
        ({"compaction": {"threshold": 80}}, "compaction.threshold is not valid"),
        ({"compaction": {"model": "nowhere/x"}}, "cannot tell where"),
        ({"max_repeats": 1}, "2 or more"),
        ({"vendor": {"native": {"context_window": -1}}}, "context_window is not valid"),
        ({"image_store": "folder"}, "image_store is not valid"),
    ],
)
async def test_a_bad_setting_is_refused_before_any_work(arguments, message, run, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr("code_agent_native.adapter.NativeAgent.open", None)
    with pytest.raises(ConfigError, match=message):
        await run(**arguments)
