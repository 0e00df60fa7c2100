"""Which of several keys pays, and what a vendor's section may say."""

import os
import subprocess
from pathlib import Path

import pytest
from claude_agent_sdk import ClaudeAgentOptions
from temporalio.exceptions import ApplicationError

from code_agent import ConfigError, UnsupportedError, create_agent, query
from code_agent._features.teams.feature import Teams
from code_agent._runtime.merge import merge
from code_agent.fleet.ceiling import Ceiling
from code_agent.fleet.request import TaskRequest, make_request
from code_agent.fleet.workflows import run_task
from code_agent.options import parse_options
from code_agent.testing import say, shell

pytestmark = pytest.mark.usefixtures("scripted_model")

KEY, BEARER, ADDRESS = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"
FIRST, SECOND = "made-up-first-key", "made-up-second-key"


def plan(choice, *levels):
    return create_agent(choice).prepare("-", {"tools": {"deny": ["Bash"]}}, *levels).plan


@pytest.mark.parametrize("choice", ["claude", {"adapter": "native", "model": "claude-opus-5"}])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"api_key": FIRST}, {"env": {KEY: SECOND}}),
        ({"auth": {"anthropic_api_key": FIRST}}, {"env": {BEARER: SECOND}}),
        ({"env": {KEY: FIRST}}, {"env": {BEARER: SECOND}}),
        ({"env": {KEY: FIRST}}, {"api_key": SECOND}),
        ({"env": {KEY: ""}}, {"auth": {"anthropic_api_key": SECOND}}),
        ({}, {"env": {KEY: "", BEARER: SECOND}}),
        ({}, {"env": {KEY: SECOND, BEARER: FIRST}}),
        ({"auth": {"anthropic_api_key": SECOND}}, {"auth": {"anthropic_api_key": None}, "api_key": None}),
    ],
)
def test_the_latest_key_pays_and_no_other_is_left_for_commands(choice, earlier, later):
    made = plan(choice, earlier, later)
    assert made.keys == [SECOND]
    assert FIRST not in made.options.env.values()


def test_a_copy_of_the_hosts_variables_changes_nothing():
    assert plan("claude", {"api_key": FIRST}, {"env": dict(os.environ)}).keys == [FIRST]
    assert plan("claude", {"env": {**os.environ, BEARER: FIRST}}).keys == [FIRST]


def test_beside_an_api_key_a_key_in_env_is_for_commands():
    made = plan("codex", {"api_key": FIRST, "env": {"OPENAI_API_KEY": SECOND}})
    assert (made.keys, made.options.env) == ([FIRST], {"OPENAI_API_KEY": SECOND})


def test_each_adapter_of_a_chain_takes_its_own_key():
    keys = {KEY: FIRST, "CODEX_API_KEY": SECOND}
    made = plan(["claude", "codex"], {"env": {"OPENAI_API_KEY": "outranked"}}, {"env": keys})
    assert (made.keys, made.options.env) == ([FIRST, SECOND], keys)


def test_a_teammate_with_an_account_of_its_own_gets_no_key_from_env(tmp_path):
    subprocess.run("git init -q; git commit -qm Start --allow-empty", shell=True, cwd=tmp_path, check=True)
    own = {"adapter": "codex", "api_key": SECOND, "base_url": "http://127.0.0.1:1/v1"}
    team = {"adapters": {"own": own, "plain": "codex"}}
    options = {"repo_path": tmp_path, "team": team, "env": {"OPENAI_API_KEY": FIRST}}
    features = create_agent("claude").prepare("-", {"tools": {"deny": ["Bash"]}}, options).features
    [roster] = [each._roster for each in features if isinstance(each, Teams)]
    assert [each.candidates[0].credentials.api_key for each in roster.plans.values()] == [SECOND, FIRST]


async def test_a_workflow_sends_no_key_in_env():
    with pytest.raises(ApplicationError, match=f"env.{KEY}"):
        await run_task("Go", repo_url="file:///repo", options={"env": {KEY: FIRST}})


def test_the_callers_key_chooses_the_adapter_and_the_provider():
    assert create_agent(env={"OPENAI_API_KEY": FIRST}).adapter.name == "codex"
    assert create_agent(auth={"openai_api_key": FIRST}).adapter.name == "codex"
    agent = create_agent(env={"MISTRAL_API_KEY": FIRST})
    account = agent.adapter.credentials(agent.merged_defaults()[0].options)
    assert (account.api_key, account.base_url) == (FIRST, "https://api.mistral.ai/v1")


def test_second_models_take_their_keys_from_env_and_a_compatible_server_gets_none():
    env = {"MISTRAL_API_KEY": FIRST, "OPENAI_API_KEY": SECOND}
    local = {"model": "local", "base_url": "http://127.0.0.1:1/v1", "env": env}
    assert plan("native", local, {"vendor": {"native": {"vision_model": "pixtral-large"}}}).keys == []
    made = plan("native", local, {"vendor": {"native": {"compaction": {"model": "mistral/small"}}}})
    assert made.keys == [FIRST]


def test_a_key_for_another_provider_than_its_model_is_refused():
    with pytest.raises(ConfigError, match="another provider"):
        plan("native", {"model": "gpt-5.5", "api_key": "sk-ant-made-up"})


@pytest.mark.parametrize("adapter", ["claude", "native"])
async def test_the_hosts_headers_go_to_no_address_in_env(adapter, scripted_model, tmp_path):
    os.environ["ANTHROPIC_CUSTOM_HEADERS"] = "X-Gateway-Key: the-hosts"
    scripted_model.script(say("ok"))
    env = {BEARER: FIRST, ADDRESS: scripted_model.url.replace("127.0.0.1", "localhost")}
    async with create_agent(adapter) as agent:
        await agent.prompt("Go", repo_path=tmp_path, env=env)
    headers = scripted_model.ledger[0].headers
    assert headers["authorization"] == f"Bearer {FIRST}"
    assert not {"x-api-key", "x-gateway-key"} & headers.keys()


async def test_no_adapter_stands_in_for_claude_code_on_bedrock(tmp_path):
    os.environ["CLAUDE_CODE_USE_BEDROCK"] = "1"
    for agent in (create_agent(), create_agent("native", model="claude-opus-5")):
        with pytest.raises(ConfigError, match="CLAUDE_CODE_USE_BEDROCK"):
            await agent.run("Go", repo_path=tmp_path)


def test_the_vertex_switch_holds_in_env_and_beside_a_gemini_key():
    env = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GEMINI_API_KEY": FIRST}
    for level in ({}, {"model": "gemini-3.8-flash"}):
        with pytest.raises(ConfigError, match="Vertex AI needs a project"):
            plan("native", level | {"env": env})


@pytest.mark.parametrize("env", [{KEY: ""}, {"CLAUDE_CODE_USE_VERTEX": "1"}])
async def test_the_drop_in_refuses_an_empty_key_and_a_switch(env, tmp_path):
    with pytest.raises(ConfigError, match=next(iter(env))):
        await anext(query(prompt="Go", options=ClaudeAgentOptions(cwd=tmp_path, env=env)))


async def test_the_drop_in_refuses_settings_that_name_another_service(tmp_path):
    (folder := Path.home() / ".claude").mkdir()
    (folder / "settings.json").write_text('{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}')
    with pytest.raises(UnsupportedError, match="CLAUDE_CODE_USE_BEDROCK"):
        await anext(query(prompt="Go", options=ClaudeAgentOptions(cwd=tmp_path)))


def test_a_fleet_takes_no_key_and_no_address_in_env(tmp_path):
    url = f"file://{tmp_path}"
    for name in (KEY, BEARER, "OLLAMA_API_KEY"):
        with pytest.raises(ConfigError, match=f"env.{name}"):
            make_request("Go", "claude", [{"repo_url": url, "env": {name: FIRST}}])
        with pytest.raises(ConfigError, match=f"env.{name}"):
            TaskRequest(prompt="Go", repo_url=url, options={"env": {name: FIRST}})
    config = {"adapter": "claude", "env": {KEY: FIRST}}
    ceiling = Ceiling("auto", config, repos=[url], variables=[ADDRESS])
    with pytest.raises(ConfigError, match="only the worker chooses"):
        ceiling.admit(
            TaskRequest(prompt="Go", repo_url=url, options={"env": {ADDRESS: "http://x"}}), tmp_path
        )


def test_hooks_for_another_adapter_add_up_under_either_name():
    """A teammate on that adapter reads the merged section."""
    entries = [{"hooks": [print]}, {"hooks": [repr]}]
    levels = [
        parse_options({"vendor": {name: {"hooks": {"PreToolUse": [entry]}}}})
        for name, entry in zip(["codex", "openai"], entries, strict=True)
    ]
    merged = merge(create_agent("claude").adapter, levels)
    assert merged.options.vendor == {"openai": {"hooks": {"PreToolUse": entries}}}


@pytest.mark.parametrize(
    ("adapter", "vendor", "named"),
    [
        ("claude", {"claude": {"can_use_tool": print}, "anthropic": {"can_use_tool": repr}}, "can_use_tool"),
        ("claude", {"claude": {"thinking": {"type": "adaptive", "budget_tokens": 9}}}, "budget_tokens"),
        ("claude", {"claude": {"thinking": {"type": "adaptive"}, "max_thinking_tokens": 9}}, "keep one"),
        ("codex", {"codex": {"approval_mode": "read-only", "approvalMode": "auto"}}, "keep one"),
        ("codex", {"codex": {"config": {"developer_instructions": "x"}}}, "system_prompt"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(adapter, vendor, named):
    with pytest.raises(ConfigError, match=named):
        plan(adapter, {"vendor": vendor})


async def test_a_setting_that_codex_does_not_know_fails_before_any_request(scripted_model, tmp_path):
    vendor = {"codex": {"config": {"model_verbosty": "low"}}}
    async with create_agent("codex", repo_path=tmp_path, vendor=vendor) as agent:
        assert "model_verbosty" in (await agent.prompt("Go")).error.message
    assert not scripted_model.ledger


async def test_after_an_interrupt_from_the_guard_no_call_runs(scripted_model, tmp_path):
    answers = [
        {"behavior": "allow", "updatedPermissions": [{"type": "setMode", "mode": "plan"}]},
        {"behavior": "deny", "interrupt": True},
    ]
    vendor = {"claude": {"can_use_tool": lambda *_: answers.pop(0) if answers else {"behavior": "allow"}}}
    scripted_model.script(
        *map(shell, ["touch a", "touch b", "touch c"]), say("ok"), shell("touch d"), say("ok")
    )
    async with create_agent("claude", repo_path=tmp_path, vendor=vendor) as agent:
        assert len((await agent.prompt("Go")).denials) == 3
        await agent.prompt("Go")
    assert os.listdir(tmp_path) == ["d"]
