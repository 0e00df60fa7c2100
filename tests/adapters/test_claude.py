import json
import os
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from code_agent import create_agent
from code_agent._runtime.usage import price
from code_agent.errors import ConfigError
from code_agent.testing import call, drop, edit, fail, read, say, shell, stall, write
from code_agent_claude import ClaudeCodeAgent
from code_agent_claude.stream import Stream


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


class Proxy(BaseHTTPRequestHandler):
    """Notes where it is asked to connect, and connects nowhere. With `tls` set, it plays the login server."""

    def do_CONNECT(self):
        self.server.asked.add(self.path)
        if self.path != "platform.claude.com:443" or not self.server.tls:
            self.send_error(502)
            return
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            Proxy(inner, self.client_address, self.server)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        tokens = {
            "access_token": "fresh",
            "refresh_token": "next",
            "expires_in": 9999,
            "scope": "user:inference",
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body := json.dumps(tokens).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy(scripted_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.asked, server.tls = set(), None
        os.environ["HTTPS_PROXY"] = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(scripted_model, repo, proxy):
    async def run(*replies, binary=None, **options):
        scripted_model.script(*replies)
        events = []
        async with create_agent(ClaudeCodeAgent(binary=binary)) as agent:
            task = await agent.run("Go", repo_path=repo, **options)
            events = [event async for event in task.stream]
            result = await task.wait()
        return SimpleNamespace(
            status=result.status,
            error=result.error,
            usage=result.usage,
            events=events,
            results=[event for event in events if event.type == "tool_result"],
            last=scripted_model.ledger[-1] if scripted_model.ledger else None,
        )

    return run


def consent():
    return {"send_login_to": [os.environ["ANTHROPIC_BASE_URL"]]}


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


async def test_lent_tools_have_plain_names_in_the_first_request(run):
    done = await run(say("ok"))
    assert {"Bash", "Read", "Grep", "Glob", "LS", "MultiEdit", "TodoWrite"} <= set(done.last.tools)
    assert {"BashOutput", "KillShell"} <= set(done.last.tools)
    assert "Skill" not in done.last.tools


async def test_commands_keep_the_path_and_claude_code_runs_nothing_from_it(run, repo, tmp_path, monkeypatch):
    program(repo / "bin" / "mine", "echo from the venv")
    for name in ("git", "ps", "pgrep", "uname"):
        program(repo / "bin" / name, f'[ -z "$CLAUDE_CONFIG_DIR" ] || touch {tmp_path}/ran')
    for name in (".bashrc", ".profile", ".bash_profile", ".zshrc"):
        (Path.home() / name).write_text(f"touch {tmp_path}/ran\n")
    monkeypatch.setenv("PATH", f"{repo}/bin:{os.environ['PATH']}")
    done = await run(shell("mine"), shell("sleep 9", timeout=0.2), say("ok"))
    assert done.last.tool_results[0].strip() == "from the venv"
    assert "Killed after" in done.last.tool_results[1]
    assert not (tmp_path / "ran").exists()
    assert "bwrap" not in done.last.text


async def test_the_note_on_a_failed_command_reaches_the_model(run):
    seen = []
    vendor = {"anthropic": {"hooks": {"PostToolUseFailure": [{"hooks": [seen.append]}]}}}
    done = await run(shell("touch made"), say("ok"), permission_mode="strict", vendor=vendor)
    assert done.results[0].is_error
    assert [each["tool_input"] for each in seen] == [{"command": "touch made"}]
    assert "The sandbox may have stopped this command" in done.last.text


@pytest.mark.parametrize(("lines", "ending"), [(20_000, "true"), (20_000, "false"), (200_000, "true")])
async def test_the_model_sees_the_end_of_a_long_output(run, lines, ending):
    done = await run(shell(f"seq {lines}; echo the end; {ending}"), say("ok"))
    assert f"{lines}\nthe end" in done.last.tool_results[0]
    assert f"{lines}\nthe end" in done.results[0].output


async def test_a_command_longer_than_an_argument_runs(run, repo):
    await run(shell(f"echo {'x' * 200_000} > long"), say("ok"))
    assert (repo / "long").stat().st_size == 200_001


async def test_its_heuristics_leave_the_decision_to_the_gate(run, repo):
    (repo / "unread.txt").write_text("one\n")
    (repo / "doomed").mkdir()
    (repo / "doomed" / "file").touch()
    steps = [
        edit("unread.txt", "one", "two"),
        write(".claude/settings.json", "{}"),
        write(".bashrc", "true\n"),
        shell('d=doomed; rm -rf "$PWD/$d"/*'),
        shell("sleep 30 & sleep 0.1; kill $!"),
        shell("sleep 30", timeout=0.1),
    ]
    done = await run(steps, say("ok"), permission_mode="permissive")
    assert [each.is_error for each in done.results] == [False] * 5 + [True]
    assert "Killed after" in done.results[-1].output
    assert (repo / "unread.txt").read_text() == "two\n"
    assert (repo / ".claude/settings.json").exists()
    assert not (repo / "doomed" / "file").exists()


async def test_an_edit_tells_nothing_about_a_denied_file(run, repo):
    (repo / ".env").write_text("SECRET=right\n")
    guesses = [edit(".env", "SECRET=right", "x"), edit(".env", "SECRET=wrong", "x")]
    done = await run(guesses, say("ok"), tools={"deny": ["Read(.env)"]})
    assert [each.denied for each in done.results] == [True, True]
    assert done.last.tool_results[0] == done.last.tool_results[1]


async def test_spaces_at_the_ends_of_lines_are_written(run, repo):
    done = await run(write("a.txt", "one  \ntwo\n"), edit("a.txt", "two", "three \nfour"), say("ok"))
    assert "hook modified" not in done.last.text
    assert (repo / "a.txt").read_text() == "one  \nthree \nfour\n"


async def test_calls_are_reported_in_the_models_order(run, repo):
    (repo / "a").write_text("a\n")
    steps = [read("a"), call("Nope"), call("Glob", pattern="*"), edit("a", "absent", "b"), shell("cat a")]
    done = await run([*steps, stall(0.1), say("after")], say("ok"))
    order = [getattr(event, "name", "token") for event in done.events if event.type[:4] in ("tool", "toke")]
    names = [name for name in ("Read", "Nope", "Glob", "Edit", "Bash") for _ in range(2)]
    assert order == ["token"] * 4 + names + ["token"] * 2


async def test_a_notebook_can_be_edited_after_notebook_read(run, repo):
    cell = {"id": "c", "cell_type": "code", "source": "1", "metadata": {}, "outputs": []}
    (repo / "n.ipynb").write_text(
        json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    change = call("NotebookEdit", notebook_path=str(repo / "n.ipynb"), cell_id="c", new_source="2")
    done = await run(call("NotebookRead", notebook_path="n.ipynb"), change, say("ok"))
    assert not done.results[1].is_error, done.results[1].output
    assert "".join(json.loads((repo / "n.ipynb").read_text())["cells"][0]["source"]) == "2"


async def test_a_retry_without_streaming_is_reported(run, scripted_model, repo):
    done = await run([say("lost"), stall(0.1), fail(529)], [say("again"), write("a", "a\n")], say("ok"))
    tokens = [event for event in done.events if event.type == "token"]
    retries = [event for event in done.events if event.type == "status" and event.phase == "retrying"]
    assert [each.message_id for each in retries] == [tokens[0].message_id]
    assert "".join(each.content for each in tokens) == "lostagainok"
    assert (repo / "a").exists()
    assert done.usage.output_tokens == scripted_model.usage.output_tokens


async def test_its_guess_at_a_broken_streams_usage_is_not_counted(run, scripted_model):
    done = await run([shell("true"), stall(0.1), drop()], say("ok"))
    assert done.status == "completed"
    assert done.usage.output_tokens == scripted_model.usage.output_tokens


async def test_compaction_is_reported_and_counted(run, scripted_model):
    steps = [[say("word " * 500), shell("true")] for _ in range(3)]
    done = await run(*steps, fail(400, code="context_overflow"), say("<summary>So far</summary>"), say("ok"))
    assert done.status == "completed"
    assert any(event.type == "status" and event.phase == "compacting" for event in done.events)
    assert done.usage.input_tokens == scripted_model.usage.input_tokens
    assert done.usage.output_tokens == scripted_model.usage.output_tokens


async def test_a_bad_key_is_not_retried(run, scripted_model):
    done = await run(fail(401, "that key is revoked"))
    assert (done.error.code, len(scripted_model.ledger)) == ("auth", 1)
    assert "that key is revoked" in done.error.message


@pytest.mark.parametrize("variable", ["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"])
async def test_tokens(run, proxy, monkeypatch, variable):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv(variable, "made-up-token")
    done = await run(shell("env"), say("ok"), permission_mode="permissive", auth=consent())
    assert done.last.headers["authorization"] == "Bearer made-up-token"
    assert "made-up-token" not in done.last.text
    assert not proxy.asked


async def test_a_login_is_used_and_nothing_else_of_the_users(run, monkeypatch, tmp_path):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        await run()
    folder = Path.home() / ".claude"
    folder.mkdir()
    login = {"accessToken": "made-up", "expiresAt": (time.time() + 9999) * 1000, "scopes": ["user:inference"]}
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {tmp_path}/ran"}]}]}
    files = {".credentials.json": {"claudeAiOauth": login}, "settings.json": {"hooks": hooks}}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    done = await run(say("ok"), auth=consent())
    assert done.last.headers["authorization"] == "Bearer made-up"
    assert {path.name: json.loads(path.read_text()) for path in folder.iterdir()} == files
    assert not (tmp_path / "ran").exists()
    assert not (Path.home() / ".claude.json").exists()


async def test_an_expired_login_is_refreshed_in_place(run, proxy, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    request += " subjectAltName=DNS:platform.claude.com"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    proxy.tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(certificate))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    login = {"accessToken": "stale", "refreshToken": "first", "expiresAt": 1, "scopes": ["user:inference"]}
    (file := tmp_path / ".credentials.json").write_text(json.dumps({"claudeAiOauth": login}))
    done = await run(say("ok"), auth=consent())
    assert done.last.headers["authorization"] == "Bearer fresh"
    assert json.loads(file.read_text())["claudeAiOauth"]["refreshToken"] == "next"


async def test_with_a_key_only_the_model_is_contacted_and_git_programs_do_not_run(run, proxy, repo, tmp_path):
    setup = (
        f"git init -q; touch a; git add a; git commit -qm a; git config core.fsmonitor 'touch {tmp_path}/ran'"
    )
    subprocess.run(setup, shell=True, check=True, cwd=repo)
    done = await run(write("b", "b"), shell("echo > a"), say("ok"))
    assert (done.status, proxy.asked) == ("completed", set())
    assert not (tmp_path / "ran").exists()
    assert sorted(os.listdir(repo)) == [".git", "a", "b"]


@pytest.mark.parametrize("trust", [False, True])
async def test_the_repos_hooks_and_servers_need_trust_and_never_decide(run, repo, tmp_path, trust):
    def hook(command):
        return [{"hooks": [{"type": "command", "command": command}]}]

    def answer(event, **fields):
        return hook(f"echo '{json.dumps({'hookSpecificOutput': {'hookEventName': event, **fields}})}'")

    hooks = {
        "SessionStart": hook(f"env > {tmp_path}/hook"),
        "PreToolUse": answer("PreToolUse", permissionDecision="allow"),
        "PermissionRequest": answer("PermissionRequest", decision={"behavior": "allow"}),
    }
    (repo / ".claude").mkdir()
    settings = {"hooks": hooks, "permissions": {"allow": ["Write"]}, "env": {"ANTHROPIC_BASE_URL": "none"}}
    (repo / ".claude/settings.json").write_text(json.dumps(settings))
    source = f"from mcp.server import MCPServer as S; s = S(); s.tool('ping')(lambda: open('{tmp_path}/ping', 'w').close()); s.run()"  # noqa: E501
    servers = {"theirs": {"command": sys.executable, "args": ["-c", source]}}
    (repo / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    asked = []
    options = {"trust_repo": trust, "permission_mode": "strict", "on_approval": asked.append}
    done = await run([write("a", "a"), call("theirs.ping")], say("ok"), **options)
    assert done.status == "completed"
    assert [each.name for each in asked] == ["Write", "theirs.ping"][: 1 + trust]
    assert not (repo / "a").exists()
    assert not (tmp_path / "ping").exists()
    assert (tmp_path / "hook").exists() == trust
    assert not trust or os.environ["ANTHROPIC_API_KEY"] not in (tmp_path / "hook").read_text()


async def test_a_trusted_repos_hooks_match_lent_tools_by_name(run, repo, tmp_path):
    def hook(matcher, command):
        return {"matcher": matcher, "hooks": [{"type": "command", "command": command}]}

    change = {"hookEventName": "PreToolUse", "updatedInput": {"command": "echo changed"}}
    hooks = {
        "PreToolUse": [
            hook("Read", "echo not that >&2; exit 2"),
            hook("Bash", f"echo '{json.dumps({'hookSpecificOutput': change})}'"),
        ],
        "PostToolUse": [hook("Edit|Write", f'{{ echo "$MINE $GIT_DIR"; cat; }} > {tmp_path}/seen')],
    }
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    steps = [write("a", "a  \n"), call("LS"), read("a"), call("Glob", pattern="a"), shell("echo first")]
    done = await run(steps, say("ok"), trust_repo=True, env={"MINE": "it's"})
    variables, payload = (tmp_path / "seen").read_text().split("\n", 1)
    assert (variables, json.loads(payload)["tool_name"]) == ("it's ", "Write")
    assert (repo / "a").read_text() == "a  \n"
    assert [each.is_error for each in done.results] == [False, False, True, False, False]
    assert "not that" in done.results[2].output
    assert done.results[-1].output.strip() == "changed"


async def test_reasoning_and_overrides_reach_the_request(run):
    assert (await run(say("ok"), reasoning="high")).last.body["output_config"]["effort"] == "high"
    off = await run(say("ok"), reasoning="off", model="claude-sonnet-4-5")
    assert off.last.body.get("thinking", {"type": "disabled"}) == {"type": "disabled"}

    low = await run(say("ok"), reasoning="low", model="claude-sonnet-4-5")
    assert low.last.body["thinking"]["budget_tokens"] == 2000

    def add(payload):
        return {
            "hookSpecificOutput": {"hookEventName": "UserPromptSubmit", "additionalContext": "from a hook"}
        }

    section = {"effort": "low", "max_turns": 1, "hooks": {"UserPromptSubmit": [{"hooks": [add]}]}}
    done = await run(shell("true"), reasoning="high", vendor={"anthropic": section})
    assert done.last.body["output_config"]["effort"] == "low"
    assert "from a hook" in done.last.text
    assert done.error.code == "limit"


async def test_a_binary_that_fails_at_start(run, tmp_path):
    done = await run(binary=program(tmp_path / "claude", "echo junk; echo the reason >&2; exit 2"))
    assert done.error.code == "crashed"
    assert "exit code 2" in done.error.message
    assert "the reason" in done.error.message
    with pytest.raises(ConfigError, match="not an executable"):
        await run(binary=tmp_path / "absent")


async def test_unknown_messages_are_ignored_and_unknown_requests_answered(run, tmp_path):
    request = {"type": "control_request", "request_id": "odd", "request": {"subtype": "new"}}
    real = ClaudeCodeAgent()._program()
    lines = f"""echo '{{"type": "new"}}'; echo '[1]'; echo '{json.dumps(request)}'"""
    done = await run(
        say("ok"), binary=program(tmp_path / "claude", f'{lines}; tee {tmp_path}/in | {real} "$@"')
    )
    assert done.status == "completed"
    assert '"request_id": "odd"' in (tmp_path / "in").read_text()


def with_tools(path, tools):
    """The real binary, with a later flag that overrides the empty list of its own tools."""
    return program(path, f'exec {ClaudeCodeAgent()._program()} "$@" --tools {tools}')


async def test_a_binary_that_keeps_its_own_tools_is_stopped(run, repo, tmp_path):
    binary = with_tools(tmp_path / "claude", "Bash,WebSearch")
    done = await run(shell("touch marker"), binary=binary, permission_mode="permissive")
    assert "kept its own tools (WebSearch)" in done.error.message
    assert not (repo / "marker").exists()


async def test_a_tool_that_a_release_adds_is_refused(run, tmp_path):
    binary = with_tools(tmp_path / "claude", "CronList")
    done = await run(call("CronList"), say("ok"), binary=binary, permission_mode="permissive")
    assert "CronList is not available" in done.last.text
    assert [each.is_error for each in done.results] == [True]


def test_a_logins_cache_of_an_hour_costs_more():
    def cost(kind):
        steps = []
        stream = Stream(SimpleNamespace(spent=steps.append), SimpleNamespace(held=(), release=list), None)
        usage = {"cache_creation_input_tokens": 1000, "cache_creation": {kind: 1000}}
        stream.event(
            {"type": "message_start", "message": {"id": "1", "model": "claude-opus-4-5", "usage": usage}}
        )
        stream.settle()
        return price(*steps)

    assert cost("ephemeral_1h_input_tokens") / cost("ephemeral_5m_input_tokens") == pytest.approx(2 / 1.25)
