import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from code_agent import Agent, Allow, ConfigError, NativeAgent, StateBackend, UnsupportedError, create_agent
from code_agent.agent import merge
from code_agent.fleet import ceiling as ceilings
from code_agent.fleet.cloning import new_folder
from code_agent.fleet.request import RequestedAdapter, TaskRequest
from code_agent.options import parse_options
from code_agent.testing import call, read, say, shell, write

URL = "https://example.invalid/team/app.git"
NATIVE = {"adapter": "native"}
Ceiling = partial(ceilings.Ceiling, repos=["https://example.invalid/team"])


@pytest.fixture
def folder(scripted_model):
    (path := new_folder()).mkdir()
    (path / "app.py").write_text("old\n")
    for words in ("init -q", "add -A", "commit -qm Start"):
        subprocess.run(["git", *words.split()], cwd=path, check=True)
    yield path
    shutil.rmtree(path)


def request(*levels, adapters=(), url=URL):
    # Unchecked, as one from a client in another language is.
    chain = [RequestedAdapter.model_validate(each) for each in adapters]
    return TaskRequest.model_construct(prompt=["Go"], repo_url=url, adapters=chain, options=list(levels))


def merged(ceiling, *levels, adapters=()):
    admitted = ceiling.admit(request(*levels, adapters=adapters), Path("/clone"))
    return [merge(each, [each.defaults, *map(parse_options, admitted.levels)]) for each in admitted.adapters]


async def run(ceiling, folder, *levels, on_approval=None, url=URL):
    admitted = ceiling.admit(request(*levels, url=url), folder, on_approval)
    async with Agent(admitted.adapters, store=None) as agent:
        result = await (await agent.launch(admitted.prepare(agent, admitted.prompt))).wait()
    result.raise_for_status()
    return result


def test_a_hook_on_the_workers_adapter_binds_a_task_on_another(scripted_model):
    hooks = {"PreToolUse": [{"hooks": [print]}]}
    ceiling = Ceiling(config=NativeAgent(hooks=hooks), repos=["https://example.com"])
    for name in ("native", "codex"):
        asked = TaskRequest(prompt="Go", repo_url="https://example.com/a.git", adapters=name)
        admitted = ceiling.admit(asked, Path("clone"))
        (adapter,) = admitted.adapters
        merged = merge(adapter, [adapter.defaults, *map(parse_options, admitted.levels)])
        assert [hook.function for hook in merged.overrides.hooks["PreToolUse"]] == [print]


def test_what_is_above_the_ceiling_is_named(scripted_model):
    ceiling = Ceiling(config=NATIVE | {"max_turns": 10, "tools": {"deny": ["Bash(curl:*)"]}})
    rules = (
        "Bash(make:*)",
        "WebFetch",
        "*",
        "Read(/etc/**)",
        "Edit(~/.profile)",
        "Edit(../x)",
        "Edit(.claude/**)",
    )
    switches = "network private_addresses trust_repo debug trace_content memory"
    workers_own = """repo_path additional_directories include_ignored resume fork session_id api_key auth
        base_url hooks on_event on_approval on_stderr on_elicitation"""
    for name, level in [
        ("permission_mode", {"permissionMode": "permissive"}),
        ("sandbox", {"sandbox": "external"}),
        *((name, {name: True}) for name in switches.split()),
        *((name, {name: "x"}) for name in workers_own.split()),
        *(("tools.auto_approve", {"tools": {"autoApprove": [rule]}}) for rule in rules),
        ("max_turns", {"max_turns": 11}),
        ("env.BASH_ENV", {"env": {"BASH_ENV": "start.sh"}}),
        ("check", {"check": "true && curl example.invalid", "isolation": "worktree"}),
        ("model", {"model": "http://example.invalid/v1"}),
        ("model", {"model": "--settings=x"}),
        ("agents.a.model", {"agents": {"a": {"description": "", "prompt": "", "model": "../x"}}}),
        ("vendor.native.compaction.model", {"vendor": {"native": {"compaction": {"model": "a b"}}}}),
        ("vendor.native.image_store", {"vendor": {"native": {"image_store": {}}}}),
        ("vendor.openai.config", {"vendor": {"openai": {"config": {"notify": ["touch", "x"]}}}}),
    ]:
        own = [{"name": "native", "options": level}]
        for where in ({"adapters": own}, {}):
            with pytest.raises(
                ConfigError, match=rf'option {name} is above this worker\'s ceiling \("auto"\)'
            ):
                merged(ceiling, {} if where else level, **where)
    for adapter, section in [
        ("claude", {"anthropic": {"permission_mode": "bypassPermissions"}}),
        ("codex", {"openai": {"approvalMode": "full-access"}}),
    ]:
        with pytest.raises(ConfigError, match="permission_mode is above"):
            merged(ceiling, {"vendor": section}, adapters=[adapter])


def test_a_request_makes_the_worker_read_no_file_and_no_variable(scripted_model, tmp_path):
    (config := tmp_path / "other.json").write_text(json.dumps(NATIVE))
    ceiling = Ceiling(config=NATIVE)
    expands = {"mcpServers": {"a": {"url": "https://example.invalid/${OPENAI_API_KEY}"}}}
    for mcp in (str(config), expands, [{"id": "a", "command": "sh"}], {"servers": str(config)}):
        with pytest.raises(ConfigError, match="register the server on the worker"):
            merged(ceiling, {"mcp": mcp})
    with pytest.raises(ConfigError, match="Unknown adapter"):
        merged(ceiling, adapters=[str(config)])
    with pytest.raises(ConfigError, match='Unknown option "binary"'):
        merged(ceiling, adapters=[{"name": "codex", "options": {"binary": "/bin/sh"}}])
    with pytest.raises(ConfigError, match="above this worker's ceiling"):
        ceiling.admit(TaskRequest(prompt="Go", repo_url=tmp_path.as_uri()), tmp_path)


def test_a_models_name_cannot_take_the_configs_key_elsewhere(scripted_model):
    ceiling = Ceiling(config=NATIVE | {"api_key": "made-up-key-of-the-worker"})
    for level in ({"model": "groq/llama"}, {"vendor": {"native": {"model": "deepseek-chat"}}}):
        with pytest.raises(ConfigError, match="would send a key to another"):
            merged(ceiling, level)
    assert merged(ceiling, {"model": "gpt-5"})[0].options.model == "gpt-5"
    assert merged(Ceiling(config=NATIVE), {"model": "claude-opus-4"})[0].options.model == "claude-opus-4"
    unnamed = Ceiling(config={"api_key": "made-up-key-of-the-worker"}, adapter="codex")
    with pytest.raises(ConfigError, match="api_key is for codex"):
        merged(unnamed, adapters=["claude"])
    assert (
        merged(Ceiling(config=NATIVE | {"api_key": "made-up"}), adapters=["claude"])[0].options.api_key
        is None
    )
    helper = {"agents": {"a": {"description": "", "prompt": "", "model": "claude-opus-4"}}}
    others = NativeAgent().credentials(merged(ceiling, helper)[0].options).other_keys
    assert others == (os.environ["ANTHROPIC_API_KEY"],)


def test_a_caller_may_tighten_and_use_what_the_worker_opens(scripted_model):
    config = NATIVE | {"network": True, "max_turns": 10, "tools": {"auto_approve": ["Bash(make:*)"]}}
    ceiling = Ceiling(config=config, variables=["CI"])
    approved = ["Bash(make:*)", "WebFetch", "Write", "Edit(src/**)"]
    first = {"network": True, "max_turns": 5, "env": {"CI": "1"}, "tools": {"auto_approve": approved}}
    [own] = merged(ceiling, first, {"network": False, "permission_mode": "strict", "timeout": 9})
    options = own.options
    assert (options.network, options.max_turns, options.permission_mode) == (False, 5, "strict")
    assert (options.env["CI"], options.tools.auto_approve, options.repo_path) == (
        "1",
        approved,
        Path("/clone"),
    )


def test_the_other_ceilings(scripted_model):
    strict, permissive = Ceiling("strict", NATIVE), Ceiling("permissive", NATIVE)
    assert merged(strict)[0].options.permission_mode == "strict"
    assert merged(permissive)[0].options.permission_mode == "auto"
    assert merged(permissive, {"permission_mode": "permissive", "network": True})[0].options.network
    with pytest.raises(ConfigError, match=r'ceiling \("strict"\)'):
        merged(strict, {"permission_mode": "auto"})
    with pytest.raises(ConfigError, match="base_url is above"):
        merged(permissive, {"base_url": "https://example.invalid"})
    with pytest.raises(ConfigError, match="lower the one or raise the other"):
        Ceiling(config=NATIVE | {"permission_mode": "permissive"})


def test_the_configs_rules_and_limits_hold_on_whichever_adapter_is_chosen(scripted_model):
    ceiling = Ceiling(config=[NATIVE | {"tools": {"deny": ["Bash"]}, "max_turns": 3}])
    chain = [{"name": "codex", "options": {"model": "gpt-5"}}, "claude"]
    for each in (*merged(ceiling, {"tools": {"deny": []}}, adapters=chain), *merged(ceiling)):
        assert each.options.max_turns == 3 and any("Bash" in rules.deny for rules in each.rules)
    assert [each.options.model for each in merged(ceiling, adapters=chain)] == ["gpt-5", None]
    assert merged(ceiling, adapters=["codex"])[0].options.model is None
    with pytest.raises(ConfigError, match="tools is above"):
        merged(ceiling, adapters=[{"name": "native", "options": {"tools": {"deny": []}}}])


def test_a_vendors_mode_cannot_turn_the_workers_guard_into_an_approver(scripted_model):
    ceiling = Ceiling(config={"adapter": "claude", "vendor": {"anthropic": {"can_use_tool": print}}})
    with pytest.raises(ConfigError, match="guard approve"):
        merged(ceiling, {"vendor": {"anthropic": {"permission_mode": "acceptEdits"}}})


async def test_tools_and_servers_are_chosen_by_name(scripted_model, folder):
    def ticket() -> str:
        """Read the ticket."""
        return "It is broken."

    servers = [{"id": "tracker", "command": sys.executable}]
    ceiling = Ceiling(config=NATIVE | {"tools": {"auto_approve": ["ticket"]}}, tools=[ticket], mcp=servers)
    scripted_model.script(call("ticket"), say("Done."))
    assert (await run(ceiling, folder, {"custom_tools": ["ticket"]})).tool_calls[0].output == "It is broken."
    assert [each.command for each in merged(ceiling, {"mcp": ["tracker"]})[0].servers] == [sys.executable]
    scripted_model.script(call("ticket"), say("Done."))
    unchosen = await run(ceiling, folder, {"check": "test -f app.py"})
    assert unchosen.tool_calls[0].is_error and unchosen.check.passed and merged(ceiling)[0].servers == []
    for level in ({"custom_tools": ["tickets"]}, {"mcp": ["trackers"]}):
        with pytest.raises(ConfigError, match="in this worker; did you mean"):
            merged(ceiling, level)


async def test_a_callers_yes_does_not_reach_beyond_the_ceiling(scripted_model, folder, tmp_path):
    asked, outside = [], tmp_path / "outside"

    def approve(question):
        asked.append(question.name)
        if question.name == "Bash":
            return Allow(input={"command": f"touch {outside}", "dangerouslyDisableSandbox": True})
        moved = question.input["content"] == "moved"
        return Allow(input={**question.input, "file_path": str(outside)} if moved else None, always=True)

    scripted_model.script(
        shell(f"touch {outside}", escalate=True),
        write(outside, "x"),
        read("/etc/passwd"),
        call("WebFetch", url=scripted_model.url),
        shell("echo changed"),
        write("a.txt", "moved"),
        write("b.txt", "kept"),
        write(outside, "x"),
        say("Done."),
    )
    level = {"permission_mode": "strict", "tools": {"ask": ["Bash"]}}
    result = await run(Ceiling(config=NATIVE), folder, level, on_approval=approve)

    assert asked == ["Bash", "Write", "Write"] and not outside.exists()
    assert [file.path for file in result.files] == ["b.txt"]
    assert len(result.denials) == 7 and all(
        "above the worker's ceiling" in it.reason for it in result.denials
    )


@pytest.mark.parametrize("isolation", ["none", "worktree"])
async def test_commands_see_their_own_clone_and_nothing_of_the_workers(scripted_model, folder, isolation):
    (other := new_folder()).mkdir()
    home = Path.home()
    (config := home / "worker.json").write_text(json.dumps(NATIVE | {"system_prompt": "the-secret"}))
    (storage := home / "storage").mkdir()
    (home / ".gitconfig").write_text("[http]\nextraHeader = the-secret\n")
    for each in (other, storage):
        (each / "file").write_text("the-secret")
    os.environ.update(TEMPORAL_TLS_CLIENT_CERT_DATA="the-secret", FSSPEC_S3="the-secret")
    os.environ.update(GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="a.b", GIT_CONFIG_VALUE_0="the-secret")
    os.environ.update(DEPLOY_TARGET="the-secret", PIP_INDEX_URL="the-mirror")
    look = f"cat {other}/file {config} {storage}/file ~/.gitconfig; env"
    scripted_model.script(shell(look), shell("git log --format=%s && echo new > app.py"), say("Done."))
    ceiling = Ceiling(config=config, hidden=[storage], shared=["PIP_INDEX_URL"])
    result = await run(ceiling, folder, {"isolation": isolation})
    shutil.rmtree(other)

    looked, worked = (each.output for each in result.tool_calls)
    assert "PATH=" in looked and "PIP_INDEX_URL=the-mirror" in looked and "the-secret" not in looked
    assert worked.strip() == "Start" and "+new" in result.diff


def test_a_models_key_cannot_be_shared(scripted_model):
    with pytest.raises(ConfigError, match="OPENAI_API_KEY cannot be shared with tasks: it is a model's key"):
        Ceiling(config=NATIVE, shared=["OPENAI_API_KEY"])


@pytest.mark.parametrize("level", [{"team": True}, {"team": {}}, {"backend": StateBackend()}])
def test_a_team_and_a_backend_are_refused_on_both_sides(scripted_model, level):
    (name,) = level
    with pytest.raises(ConfigError, match=f"{name} cannot cross the network: a worker checkpoints"):
        create_agent(temporal="127.0.0.1:1", **level)
    with pytest.raises(UnsupportedError, match=f"{name} does not work on a fleet.* Leave it out"):
        merged(Ceiling(config=NATIVE), level)
    with pytest.raises(UnsupportedError, match="Take it out of the worker's config"):
        Ceiling(config=NATIVE | level)
    assert not merged(Ceiling(config=NATIVE), {"team": False})[0].options.team


async def test_notes_belong_to_the_repos_url(scripted_model, folder):
    ceiling = Ceiling(config=NATIVE | {"memory": True})
    scripted_model.script(call("MemorySave", type="project", text="Tabs, not spaces."), *[say("Done.")] * 3)
    await run(ceiling, folder)
    await run(ceiling, folder, url=URL.replace("app", "other"))
    assert "Tabs" not in scripted_model.ledger[-1].user_text
    await run(ceiling, shutil.copytree(folder, folder / "again"), url=URL.removesuffix(".git"))
    assert "Tabs, not spaces." in scripted_model.ledger[-1].user_text
