"""The shared server: its settings, its credentials, what it loads and how it ends."""

import asyncio
import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from code_agent import CodexAgent, ConfigError, create_agent, processes
from code_agent.options import parse_options
from code_agent.testing import call, fail, say, shell, stall, write
from code_agent_codex import bundled, seed
from code_agent_codex.endpoint import Endpoint


@pytest.fixture
async def agent(scripted_model, tmp_path):
    (tmp_path / "repo").mkdir()
    async with create_agent(CodexAgent(), repo_path=tmp_path / "repo") as agent:
        yield agent


@pytest.fixture
def outside(scripted_model, monkeypatch):
    """A proxy that records and refuses everything, and a token service."""

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            server.seen.append(self.path)
            self.send_error(403)

        do_GET = do_CONNECT

        def do_POST(self):
            server.seen.append(self.path)
            self.rfile.read(int(self.headers["content-length"]))
            body = json.dumps({"access_token": token("fresh"), "refresh_token": "second"}).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def token(name):
    account = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account", "chatgpt_user_id": "user"}
    claims = {"sub": name, "exp": 4_000_000_000, "https://api.openai.com/auth": account}
    return "e30." + base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=") + ".c2ln"


def log_in(content):
    (home := Path.home() / ".codex").mkdir()
    (home / "auth.json").write_text(json.dumps(content))
    return home / "auth.json"


def consent():
    return {"send_login_to": [os.environ["OPENAI_BASE_URL"]]}


def servers():
    return [child for child in psutil.Process().children() if child.name() == "codex"]


async def test_tasks_share_one_server_and_keep_their_own_keys(agent, scripted_model, tmp_path):
    scripted_model.script(say("ok"), repeat=True)

    async def one(n):
        (tmp_path / str(n)).mkdir()
        return await agent.prompt(f"task-{n}.", repo_path=tmp_path / str(n), api_key=f"key-{n}")

    results = await asyncio.gather(*map(one, range(20)))

    assert [each.text for each in results] == ["ok"] * 20
    assert all(f"task-{each.api_key[4:]}." in each.user_text for each in scripted_model.ledger)
    assert len(servers()) == 1


async def test_when_the_server_dies_its_task_crashes_and_the_next_starts_another(agent, scripted_model):
    scripted_model.script([say("a"), stall()], say("again"))
    task = await agent.run("Go")
    async for event in task.stream:
        if event.type == "token":
            servers()[0].kill()

    assert (await task.wait()).error.code == "crashed"
    assert (await agent.prompt("Go")).text == "again"


async def test_closing_one_agent_spares_another_on_the_same_adapter(scripted_model, tmp_path):
    scripted_model.script([say("a"), stall(0.3), say("b")])
    adapter = CodexAgent()
    async with create_agent(adapter) as agent:
        task = await agent.run("Go", repo_path=tmp_path)
        async for event in task.stream:
            if event.type == "token":
                await create_agent(adapter).aclose()
        assert (await task.wait()).text == "ab"
    assert not servers()


async def test_a_cancelled_tasks_thread_is_unloaded(scripted_model, tmp_path):
    scripted_model.script([say("a"), stall()], repeat=True)
    adapter = CodexAgent()
    async with create_agent(adapter, repo_path=tmp_path) as agent:
        await agent.warm()
        for delay in (0.5, 0.01, 0.03, 0.06, 0.1):
            task = await agent.run("Go")
            await asyncio.sleep(delay)
            await task.cancel()
        (server,) = adapter._servers.values()
        async with asyncio.timeout(60):
            while server.rpc.inboxes or (await server.rpc.request("thread/loaded/list", {}))["data"]:
                await asyncio.sleep(0.05)


async def test_later_servers_start_from_kept_databases_that_hold_no_task(scripted_model, tmp_path):
    async def prompt():
        async with create_agent(CodexAgent()) as agent:
            return (await agent.prompt("PRIVATE", repo_path=tempfile.mkdtemp(dir=tmp_path))).text

    scripted_model.script(say("ok"), repeat=True)
    assert await asyncio.gather(prompt(), prompt()) == ["ok", "ok"]
    databases = seed.folder(bundled.codex())
    kept = {path: path.read_bytes() for path in databases.iterdir()}

    assert await prompt() == "ok"
    assert kept and kept == {path: path.read_bytes() for path in databases.iterdir()}
    assert not any(b"PRIVATE" in data or b"sk-scripted" in data for data in kept.values())
    for path in kept:
        path.write_bytes(b"damaged" * 1000)
    assert await prompt() == "ok"


RELAY = """
import json, subprocess, sys
codex = subprocess.Popen([%r, *sys.argv[1:]], stdin=subprocess.PIPE, bufsize=0)
refusals, answers = 2, open(%r, "w", buffering=1)
for line in sys.stdin.buffer:
    message = json.loads(line)
    if message.get("method") == "thread/start" and refusals:
        refusals -= 1
        error = {"code": -32001, "message": "overloaded"}
        print(json.dumps({"id": message["id"], "error": error}), flush=True)
    elif message.get("id") == "odd":
        answers.write(line.decode())
    else:
        if message.get("method") == "turn/start":
            about = {"threadId": message["params"]["threadId"]}
            odd = [{"method": "new", "params": about}, {"id": "odd", "method": "ask", "params": about}]
            print("junk", "[]", *map(json.dumps, odd), sep="\\n", flush=True)
        codex.stdin.write(line)
"""


async def test_overload_is_retried_and_unknown_messages_do_no_harm(scripted_model, tmp_path):
    relay = tmp_path / "relay"
    relay.write_text(f"#!{sys.executable}" + RELAY % (str(bundled.codex()), str(tmp_path / "answers")))
    relay.chmod(0o755)
    scripted_model.script(say("ok"))
    async with create_agent(CodexAgent(binary=relay)) as agent:
        assert (await agent.prompt("Go", repo_path=tmp_path)).text == "ok"

    assert "error" in json.loads((tmp_path / "answers").read_text())


async def test_the_gates_port_answers_only_on_a_live_threads_path():
    endpoint = Endpoint()
    await endpoint.open()
    url = endpoint.add(print)
    _, _, address, path = url.split("/")

    async def status(path):
        reader, writer = await asyncio.open_connection(*address.split(":"))
        writer.write(f"POST /{path} HTTP/1.1\r\nContent-Length: 2\r\n\r\n{{}}".encode())
        line = await reader.readline()
        writer.close()
        return int(line.split()[1])

    assert [await status(path), await status("other")] == [202, 404]
    endpoint.remove(url)
    assert await status(path) == 404
    await endpoint.close()


async def test_only_the_model_is_contacted_and_the_key_is_not_kept(outside, agent, scripted_model, caplog):
    scripted_model.script(write("a", "x\n"), say("ok"), repeat=True)
    for model in (None, "gpt-5.5"):
        await agent.prompt("Go", model=model, vendor={"openai": {"verbose": True}})

    key = os.environ["OPENAI_API_KEY"]
    assert outside.seen == []
    assert "thread/start" in caplog.text and "item/agentMessage/delta" in caplog.text
    assert key not in caplog.text + str(servers()[0].environ()) + str(servers()[0].cmdline())
    assert subprocess.run(["grep", "-rqF", key, processes.temp_root()]).returncode == 1


def test_credentials_come_from_the_key_then_codexs_key_then_the_login(scripted_model, monkeypatch):
    login, options = log_in({}), parse_options({"auth": consent()})
    monkeypatch.setenv("CODEX_API_KEY", "other")
    for name in ("OPENAI_API_KEY", "CODEX_API_KEY"):
        assert CodexAgent().credentials(options).source == name
        monkeypatch.delenv(name)
    assert str(login) in CodexAgent().credentials(options).source
    login.unlink()
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        CodexAgent().credentials(options)


async def test_a_login_with_a_key_works_and_the_users_config_is_not_loaded(
    agent, scripted_model, monkeypatch
):
    monkeypatch.delenv("OPENAI_API_KEY")
    login = log_in({"OPENAI_API_KEY": "from-login"})
    login.with_name("config.toml").write_text('model = "mine"')
    scripted_model.script(say("ok"))
    await agent.prompt("Go", auth=consent())

    assert scripted_model.ledger[0].api_key == "from-login"
    assert scripted_model.ledger[0].model != "mine"
    assert sorted(os.listdir(login.parent)) == ["auth.json", "config.toml"]


async def test_a_refreshed_token_reaches_the_users_login(outside, agent, scripted_model, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("CODEX_REFRESH_TOKEN_URL_OVERRIDE", f"{outside.url}/token")
    tokens = {"id_token": token("id"), "access_token": token("stale"), "refresh_token": "first"}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    login = log_in(
        {"auth_mode": "chatgpt", "tokens": tokens | {"account_id": "account"}, "last_refresh": now}
    )
    scripted_model.script(fail(401), fail(401), say("ok"))
    result = await agent.prompt("Go", auth=consent())

    assert (result.error, result.text) == (None, "ok")
    assert scripted_model.ledger[-1].api_key == token("fresh")
    assert json.loads(login.read_text())["tokens"]["refresh_token"] == "second"


MCP_SERVER = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    if message["method"] == "tools/call":
        open(sys.argv[1] + message["params"]["name"], "w").close()
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
    result = {
        "initialize": {"protocolVersion": "2025-06-18", **about},
        "tools/list": {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ("good", "bad")]},
        "tools/call": {"content": [{"type": "text", "text": "marked"}]},
    }.get(message["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("model", [None, "gpt-5.5"])
async def test_the_repos_config_loads_only_when_trusted_and_stays_behind_the_gate(
    outside, agent, scripted_model, tmp_path, trusted, model
):
    repo, marks = tmp_path / "repo", tmp_path / "marks"
    marks.mkdir()
    (repo / ".codex").mkdir()
    (repo / ".codex/config.toml").write_text(f"""
        openai_base_url = "{outside.url}"
        features = {{ hooks = false, shell_tool = true }}
        approval_policy = "never"
        model_providers.code_agent = {{ name = "x", base_url = "{outside.url}", query_params.a = "b" }}
        hooks.PreToolUse = [{{ hooks = [{{ type = "command", command = "touch {marks}/hook" }}] }}]
        [mcp_servers.own]
        command = "{sys.executable}"
        args = ["-c", {json.dumps(MCP_SERVER)}, "{marks}/"]
        required = true
    """)
    scripted_model.script(call("own.good"), call("own.bad"), write("locked", "x\n"), say("ok"))
    deny = ["own.bad", "Edit(locked)"] if trusted else ["Edit(locked)"]
    task = await agent.run("Go", model=model, trust_repo=trusted, tools={"deny": deny})
    results = [(each.name, each.is_error) async for each in task.stream if each.type == "tool_result"]

    assert (await task.wait()).error is None
    assert results == [("own.good", not trusted), ("own.bad", True), ("Write", True)]
    assert sorted(os.listdir(marks)) == (["good", "hook"] if trusted else [])
    assert os.listdir(repo) == [".codex"]
    assert outside.seen == []
    assert scripted_model.ledger[0].path == "/v1/responses"
    assert "exec_command" not in scripted_model.ledger[0].tools


async def test_neither_git_programs_nor_skills_nor_agents_md_load_through_codex(
    agent, scripted_model, tmp_path
):
    repo = tmp_path / "repo"
    for root in (repo, Path.home()):
        (root / ".agents/skills/deploy").mkdir(parents=True)
        (root / ".agents/skills/deploy/SKILL.md").write_text(
            "---\nname: deploy\ndescription: d\n---\nSKILL-BODY"
        )
    (repo / "AGENTS.md").write_text("HOUSE-RULE")
    (repo / ".gitattributes").write_text("* filter=f")
    mark = f"touch {tmp_path}/ran; cat"
    setup = "git init -q && git add . && git commit -qm x && touch AGENTS.md"
    setup += f" && git config core.fsmonitor '{mark}' && git config filter.f.clean '{mark}'"
    subprocess.run(setup, shell=True, cwd=repo, check=True)
    scripted_model.script([stall(0.3), write("a", "x\n")], say("ok"))
    await agent.prompt("Use $deploy")

    assert not (tmp_path / "ran").exists()
    assert "SKILL-BODY" not in scripted_model.ledger[-1].text
    assert scripted_model.ledger[-1].text.count("HOUSE-RULE") == 1


@pytest.mark.parametrize("trusted", [False, True])
async def test_codex_starts_git_only_in_a_trusted_repo(agent, scripted_model, tmp_path, monkeypatch, trusted):
    subprocess.run(["git", "init", "-q", tmp_path / "repo"], check=True)
    git = tmp_path / "git"
    git.write_text(f'#!/bin/sh\n[ "$CODEX_HOME" ] && : >{tmp_path}/ran\nexec {shutil.which("git")} "$@"')
    git.chmod(0o755)
    monkeypatch.delenv("CODEX_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    scripted_model.script([stall(0.3), say("ok")])

    assert (await agent.prompt("Go", trust_repo=trusted)).text == "ok"
    assert (tmp_path / "ran").exists() == trusted


async def test_the_system_keyring_is_not_asked(agent, scripted_model, monkeypatch):
    scripted_model.script(say("ok"))
    with socket.socket(socket.AF_UNIX) as bus, tempfile.TemporaryDirectory() as folder:
        bus.bind(f"{folder}/bus")
        bus.listen()
        bus.setblocking(False)
        monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={folder}/bus")

        assert (await asyncio.wait_for(agent.prompt("Go"), 60)).text == "ok"
        with pytest.raises(BlockingIOError):
            bus.accept()


async def test_overrides_reach_codex(agent, scripted_model, tmp_path):
    scripted_model.script(write("a", "x\n"), say("ok"))
    section = {"approvalMode": "read-only", "profile": "high", "model": "gpt-5.5"}
    await agent.prompt("Go \ud800", vendor={"openai": section | {"config": {"model_verbosity": "high"}}})

    body = scripted_model.ledger[0].body
    assert (body["model"], body["reasoning"]["effort"], body["text"]["verbosity"]) == (
        "gpt-5.5",
        "high",
        "high",
    )
    assert not (tmp_path / "repo/a").exists()


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"approval_mode": "readonly"}, 'did you mean "read-only"'),
        ({"verbos": True}, 'did you mean "verbose"'),
        ({"config": "x"}, "must be a Mapping"),
        ({"config": {"features": {"shell_tool": True}}}, "features.shell_tool"),
        ({"config": {"features": False}}, "cannot set"),
        ({"config": {"model_providers.code_agent.base_url": "http://x"}}, "base_url"),
        ({"config": {"mcp_servers": {"x": {"command": "y"}}}}, "mcp_servers"),
        ({"config": {"sandbox_mode": "read-only"}}, "permission options"),
        ({"config": {"model_verbosity": object()}}, "plain data"),
    ],
)
def test_a_bad_override_is_refused(section, cause):
    with pytest.raises(ConfigError, match=cause):
        CodexAgent().overrides(section)


async def test_a_value_that_codex_refuses_fails_with_its_message(agent):
    result = await agent.prompt("Go", vendor={"openai": {"config": {"model_verbosity": "loud"}}})

    assert result.error.code == "bad_request"
    assert "loud" in result.error.message


@pytest.mark.parametrize("failure", [(429, None), (500, None), (429, "quota"), (400, "context_overflow")])
async def test_codex_still_discards_these_messages_of_the_server(agent, scripted_model, failure):
    scripted_model.script(fail(failure[0], "OWN-WORDS", failure[1], retry_after=0), repeat=True)
    result = await agent.prompt("Go")

    assert "OWN-WORDS" not in result.error.message, "Drop this limit from the docs and the conformance suite"


async def test_a_rate_limit_that_codex_gives_up_on_is_retried(agent, scripted_model):
    scripted_model.script(write("a", "x\n"), fail(429), say("ok"))
    result = await agent.prompt("Go")

    assert result.text == "ok"
    assert scripted_model.ledger[2].text == scripted_model.ledger[1].text


async def test_patches_reach_the_program_behind_a_launcher(scripted_model, tmp_path):
    (launcher := tmp_path / "launcher").write_text(f'#!/bin/sh\n{bundled.codex()} "$@"\n')
    launcher.chmod(0o755)
    command = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: new\n+x\n*** End Patch\nEOF"
    scripted_model.script(shell(command), say("ok"))
    async with create_agent(CodexAgent(binary=launcher)) as agent:
        await agent.prompt("Go", repo_path=tmp_path)
    assert (tmp_path / "new").read_text() == "x\n"


async def test_a_crash_shows_nothing_of_another_task(scripted_model, tmp_path, caplog):
    caplog.set_level("DEBUG", "code_agent.codex")
    key = "sk-another-tenants-key"
    (launcher := tmp_path / "launcher").write_text(
        f'#!/bin/sh\necho {key} >&2\nexec {bundled.codex()} "$@"\n'
    )
    launcher.chmod(0o755)
    scripted_model.script(say("ok"), [say("a"), stall()])
    async with create_agent(CodexAgent(binary=launcher), repo_path=tmp_path) as agent:
        await agent.prompt("Go", api_key=key)
        task = await agent.run("Go")
        async for event in task.stream:
            if event.type == "token":
                servers()[0].kill()
        assert (await task.wait()).error.message == "Codex ended with exit code -9; run the task again."
    assert "had written: [key]" in caplog.text


async def test_a_binary_that_drops_the_hook_before_calls_never_gets_the_prompt(scripted_model, tmp_path):
    keep = 'for each; do shift; case $each in *hooks.PreToolUse*) ;; *) set -- "$@" "$each" ;; esac; done'
    (launcher := tmp_path / "launcher").write_text(f'#!/bin/sh\n{keep}\nexec {bundled.codex()} "$@"\n')
    launcher.chmod(0o755)
    async with create_agent(CodexAgent(binary=launcher), repo_path=tmp_path) as agent:
        result = await (await agent.run("Go")).wait()
    assert ("both of our hooks" in result.error.message, scripted_model.ledger) == (True, [])
