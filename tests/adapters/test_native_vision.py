"""Images for a model that cannot see."""

import hashlib

import pytest

from code_agent import ConfigError, Image, NativeAgent, UnsupportedError, create_agent
from code_agent.testing import call, fail, read, say
from code_agent_native import FileImageStore, MemoryImageStore

PICTURE = Image(b"\x89PNG\r\n\x1a\n made up")
ID = hashlib.sha256(PICTURE.data).hexdigest()[:16]
LOOK = call("ViewImage", image_id=ID, question="Which colour?")


@pytest.fixture
def run(scripted_model, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE.data)

    async def run(prompt="Go", options=None, **arguments):
        async with create_agent(NativeAgent(**{"model": "o3-mini"} | arguments)) as agent:
            return await agent.prompt(prompt, repo_path=tmp_path, **options or {})

    return run


async def test_an_image_in_the_prompt_is_refused(run, scripted_model):
    with pytest.raises(UnsupportedError, match="image"):
        await run(["Look", PICTURE])
    with pytest.raises(UnsupportedError, match="image"):
        await run(["Look", PICTURE], model="gpt-5.5", vision=False)
    with pytest.raises(ConfigError, match="cannot see"):
        await run(vision_model="o1-mini")
    assert not scripted_model.ledger


async def test_an_image_from_a_tool_becomes_a_note(run, scripted_model):
    scripted_model.script(read("a.png"), say("Done"))
    await run()
    last = scripted_model.ledger[-1]
    assert not last.images and "cannot see images" in last.tool_results[0] and "ViewImage" not in last.tools


@pytest.mark.parametrize("arguments", [{"model": "gpt-5.5"}, {"vision": True}])
async def test_a_model_that_sees_gets_the_image_itself(arguments, run, scripted_model):
    scripted_model.script(say("Done"))
    await run(["Look", PICTURE], vision_model="gpt-5", **arguments)
    [request] = scripted_model.ledger
    assert request.images == [PICTURE.data_url] and "ViewImage" not in request.tools


@pytest.mark.parametrize("source", ["prompt", "tool"])
@pytest.mark.parametrize("kept", ["default", "files", "memory"])
async def test_the_vision_model_answers_as_a_tool(source, kept, run, scripted_model, tmp_path_factory):
    store = {"files": FileImageStore(tmp_path_factory.mktemp("images")), "memory": MemoryImageStore()}.get(
        kept
    )
    scripted_model.script(*[read("a.png")] * (source == "tool"), LOOK, say("Red"), say("Done"))
    prompt = ["Look", PICTURE] if source == "prompt" else "Go"
    result = await run(prompt, vision_model="gpt-5", image_store=store)
    *_, before, look, after = scripted_model.ledger
    assert ID in before.text and not after.images and after.tool_results[-1] == "Red"
    assert (look.model, look.images, look.user_text) == ("gpt-5", [PICTURE.data_url], "Which colour?")
    assert (result.tool_calls[-1].name, result.tool_calls[-1].output, result.text) == (
        "ViewImage",
        "Red",
        "Done",
    )
    assert result.usage.input_tokens == scripted_model.usage.input_tokens
    assert store is None or store.get(ID) == PICTURE


async def test_a_bad_call_or_a_failed_look_goes_back_to_the_model(run, scripted_model, tmp_path):
    wrong = [call("ViewImage", image_id="a.png", question="?"), call("ViewImage", image_id=ID)]
    scripted_model.script([*wrong, LOOK], fail(400, "Too blurry"), say("Done"))
    result = await run(["Look", PICTURE], vision_model="gpt-5", image_store=FileImageStore(tmp_path))
    unknown, incomplete, failed = scripted_model.ledger[-1].tool_results
    assert "no image has the id" in unknown and "give both" in incomplete and "Too blurry" in failed
    assert result.text == "Done" and all(each.is_error for each in result.tool_calls)


async def test_the_gate_judges_a_look(run, scripted_model):
    hooks = {"PreToolUse": [{"hooks": [lambda call: {"decision": "block", "reason": "Not that"}]}]}
    scripted_model.script(LOOK, say("Done"))
    result = await run(["Look", PICTURE], {"vendor": {"native": {"hooks": hooks}}}, vision_model="gpt-5")
    assert [each.name for each in result.denials] == ["ViewImage"]
    assert not any(each.images for each in scripted_model.ledger)


async def test_a_resumed_session_keeps_its_images_within_reach(scripted_model, tmp_path):
    scripted_model.script(say("Seen"), say("Noted"), LOOK, say("Red"), say("Done"))
    blind = {"model": "o3-mini", "vendor": {"native": {"vision_model": "gpt-5"}}}
    async with create_agent(NativeAgent(), repo_path=tmp_path) as agent:
        session = (await agent.prompt(["Look", PICTURE])).session_id
        await agent.prompt("Go on", resume=session, **blind)
        await agent.prompt("Look again", resume=session, **blind)
    assert [len(each.images) for each in scripted_model.ledger] == [1, 0, 0, 1, 0]


async def test_a_tools_image_that_the_server_refuses_becomes_a_note(run, scripted_model):
    refusal = fail(400, "image exceeds 5 MB maximum")
    scripted_model.script(read("a.png"), refusal, say("Done"), refusal)
    assert (await run(model="claude-sonnet-5-6")).text == "Done"
    last = scripted_model.ledger[-1]
    assert not last.images and "exceeds 5 MB" in last.tool_results[0]
    assert (await run(["Look", PICTURE], model="claude-sonnet-5-6")).error.code == "bad_request"
