"""Where a key may go when a task has more than one model, and where it may not."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from code_agent import ConfigError, NativeAgent, UnsupportedError, create_agent
from code_agent.testing import call, read, say, shell

KEY, OTHER = "made-up-for-mistral", "mistral-medium-latest"


def sub_agent(model):
    return {"agents": {"scout": {"description": "Looks.", "prompt": "Look.", "model": model}}}


def roles(model):
    sections = ({"vision_model": model}, {"compaction": {"model": model}})
    return [sub_agent(model), *({"vendor": {"native": each}} for each in sections)]


@pytest.fixture
def run(scripted_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", KEY)
    monkeypatch.setenv("MISTRAL_BASE_URL", scripted_model.url.replace("127.0.0.1", "localhost"))

    async def run(adapter=None, **options):
        async with create_agent(NativeAgent(**adapter or {})) as agent:
            return await agent.prompt("Go", repo_path=tmp_path, **options)

    return run


@pytest.mark.parametrize("role", roles(OTHER))
async def test_a_second_models_key_is_in_no_command_event_or_log(role, run, scripted_model, tmp_path, capsys):
    (tmp_path / "a").write_text(KEY)
    scripted_model.script([shell("env > seen"), shell(f"echo {KEY}"), read("a")], say("Done"))
    result = await run(permission_mode="permissive", debug=True, **role)
    assert KEY not in (tmp_path / "seen").read_text() + capsys.readouterr().err
    assert ["[key]" in each.output for each in result.tool_calls] == [False, True, True]


@pytest.mark.parametrize("role", roles("gemini-3.8-flash"))
async def test_a_second_models_missing_key_is_named_before_any_work(role, run):
    with pytest.raises(ConfigError, match="GEMINI_API_KEY"):
        await run(**role)


@pytest.mark.parametrize("role", roles("ollama/llava"))
async def test_a_cost_limit_needs_every_models_price(role, run):
    with pytest.raises(UnsupportedError, match="price of ollama/llava"):
        await run(max_cost_usd=1, **role)


async def test_a_sub_agent_has_its_own_providers_key_and_abilities(run, scripted_model, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    scripted_model.script(call("Agent", prompt="Child job", subagent_type="scout"), say("Done"))
    scripted_model.script(read("a.png"), say("Seen"), when="Child job")
    await run({"api_key": "given", "model": "gpt-5.5", "vision": False}, **sub_agent(OTHER))
    assert [each.api_key for each in scripted_model.ledger] == ["given", KEY, KEY, "given"]
    assert scripted_model.ledger[2].images


async def test_an_api_key_does_not_follow_a_later_model_to_another_provider(run, scripted_model):
    scripted_model.script(say("Done"), repeat=True)
    for model in ("gpt-5", OTHER):
        await run({"api_key": "given", "model": "gpt-5.5"}, model=model)
    await run({"api_key": "sk-ant-made-up"}, model=OTHER)
    await run({"api_key": "given"}, model=OTHER)
    await run(
        {"api_key": "gateway", "model": "gpt-5.5", "base_url": f"{scripted_model.url}/v1"}, model="qwen3"
    )
    assert [each.api_key for each in scripted_model.ledger] == ["given", KEY, KEY, "given", "gateway"]


@pytest.mark.parametrize("model", ["gpt-5.5", "claude-sonnet-5-6", "gemini-3.8-flash", "groq/qwen3"])
async def test_a_redirect_is_named_and_not_followed(model, run, scripted_model):
    class Moved(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(307)
            self.send_header("location", scripted_model.url + self.path)
            self.end_headers()

    scripted_model.script(say("Done"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Moved) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = await run(
                model=model, api_key="given", base_url=f"http://127.0.0.1:{server.server_port}"
            )
        finally:
            server.shutdown()
    assert [each.api_key for each in scripted_model.ledger] == []
    assert f"redirects to {scripted_model.url}" in result.error.message
