import json
import subprocess
import sys

import pytest
from pydantic import BaseModel

from code_agent import CodexAgent, ConfigError, Image
from code_agent.fleet.request import TaskRequest, check_repo, make_request

URL = "https://example.invalid/team/app.git"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def made(choice=None, *levels, prompt="Fix it", **options):
    return make_request(prompt, choice, [{"repo_url": URL}, *levels, options])[0]


def test_a_request_survives_json_and_the_callbacks_stay():
    class Verdict(BaseModel):
        ok: bool

    defaults = {"repo_path": URL, "on_event": repr, "tools": {"deny": ["Bash"]}, "store": None, "maxTurns": 9}
    options = {
        "ref": "v1",
        "onEvent": print,
        "on_approval": bool,
        "output_schema": Verdict,
        "mcp": ["tracker"],
    }
    request, callbacks = make_request(["Look", Image(PNG)], "codex", [defaults, options])

    assert callbacks == {"on_event": print, "on_approval": bool}
    assert TaskRequest.model_validate_json(request.model_dump_json()) == request
    assert (request.repo_url, request.ref, request.adapters[0].name) == (URL, "v1", "codex")
    assert request.parts() == ["Look", Image(PNG)]
    assert request.options == [
        {"tools": {"deny": ["Bash"]}, "max_turns": 9},
        {"output_schema": Verdict.model_json_schema(), "mcp": {"servers": ["tracker"]}},
    ]


def test_every_way_to_choose_an_adapter(tmp_path):
    def chain(request):
        return [(each.name, each.options) for each in request.adapters], request.options

    config = tmp_path / "config.json"
    entries = [{"adapter": "claude", "model": "opus"}, "codex"]
    config.write_text(json.dumps({"adapter": entries, "max_turns": 3}))
    assert chain(made()) == ([], [])
    assert chain(made(CodexAgent(model="gpt-5.5"))) == ([("codex", {})], [{"model": "gpt-5.5"}])
    assert chain(made(config)) == ([("claude", {"model": "opus"}), ("codex", {})], [{"max_turns": 3}])
    assert chain(made(config, adapter="claude")) == ([("claude", {})], [{"model": "opus"}, {"max_turns": 3}])
    assert chain(made(entries[0], adapter="codex")) == ([("codex", {})], [])
    native = made({"adapter": "native", "context_window": 2000})
    assert native.options == [{"vendor": {"native": {"context_window": 2000}}}]


async def turns():
    yield "One"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"custom_tools": [print]}, "custom_tools cannot cross the network: register the function"),
        ({"vendor": {"native": {"hooks": {"PreToolUse": [{"hooks": [print]}]}}}}, "vendor.native.hooks"),
        ({"model": object()}, "model cannot cross"),
        ({"api_key": "sk-secret"}, "api_key cannot cross the network: keys never"),
        ({"auth": {"openai_api_key": "sk-secret"}}, "auth cannot cross"),
        ({"choice": CodexAgent(api_key="sk-secret")}, "api_key cannot cross"),
        ({"choice": [{"adapter": "codex", "apiKey": "sk-secret"}, "claude"]}, "api_key cannot cross"),
        ({"choice": {"adapter": "codex", "binary": "/bin/codex"}}, "binary cannot cross"),
        ({"env": {"NPM_TOKEN": "sk-secret"}}, "env.NPM_TOKEN cannot cross"),
        ({"mcp": {"mcpServers": {"a": {"command": "a", "args": ["${HOME}"]}}}}, "register the server"),
        ({"mcp": "servers.json"}, "register the server"),
        ({"resume": "abc"}, "resume cannot cross"),
        ({"timeout": float("inf")}, "finite"),
        ({"repo_path": "../app"}, "needs a git URL"),
        ({"repo_url": "https://me:sk-secret@example.invalid/app"}, "would enter workflow history"),
        ({"max_turn": 3}, 'did you mean "max_turns"'),
        ({"prompt": turns()}, "async iterable"),
        ({"prompt": " "}, "prompt is empty"),
    ],
)
def test_what_cannot_cross_is_named(given, message):
    with pytest.raises(ConfigError, match=message) as raised:
        made(**given)
    assert "sk-secret" not in str(raised.value)


def test_a_task_needs_a_url():
    with pytest.raises(ConfigError, match="pass repo_url"):
        make_request("Fix it")


@pytest.mark.parametrize(
    "url", [URL, "git@example.invalid:team/app.git", "ssh://git@[::1]:22/app", "file:///srv/my app"]
)
def test_usual_urls_pass(url):
    check_repo(url, "feature/größe-1.2")


@pytest.mark.parametrize(
    "url",
    [
        *("--upload-pack=x:y", "ext::sh -c x", "ssh://-oProxyCommand=x/app", "ssh://-x@host/app", "host:-x"),
        *("/srv/app", "app", "", "ftp://host/app", "file://host/app", "https://host/a\nb", "https:///app"),
        *("https://sk-secret@host/app", "ssh://me:sk-secret@host/app", "https://host/app?token=sk-secret"),
        *("me:sk-secret@host:app", "ftp://me:sk-secret@host/app", "https://me:sk-secret/x@host/app"),
    ],
)
def test_other_urls_are_refused_and_no_secret_is_quoted(url):
    with pytest.raises(ConfigError) as raised:
        check_repo(url)
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    "ref", ["", "--upload-pack=x", "a b", "main:other", "+main", "main~1", "a..b", "@{1}"]
)
def test_a_ref_is_only_a_name(ref):
    with pytest.raises(ConfigError, match="not the name of a branch"):
        check_repo(URL, ref)


def test_a_workflow_makes_one_plainly_and_cannot_put_a_key_in_it():
    request = TaskRequest(prompt="Fix it", repo_url=URL, adapters="codex", options={"max_turns": 3})
    assert request == made("codex", max_turns=3)
    with pytest.raises(ConfigError, match="keys never enter"):
        TaskRequest(prompt="Fix it", repo_url=URL, options={"apiKey": "sk-secret"})


def test_importing_the_workflows_leaves_the_core_unloaded():
    code = "import sys, code_agent.fleet.workflows; assert 'code_agent.options' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
