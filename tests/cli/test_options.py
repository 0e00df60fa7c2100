import base64
import json
import sys

import pytest

from code_agent import event_json
from code_agent.testing import call, fail, say, shell, stall, write
from code_agent.testing.conformance.rigging import web_server
from code_agent.testing.mcp_server import PNG


@pytest.mark.parametrize("limit", ["--max-turns 1", "--max-cost 1e-9", "--max-tokens 1", "--timeout 1"])
def test_a_limit_fails_the_task_and_names_its_flag(cli, scripted_model, limit):
    scripted_model.script(write("kept", "1\n"), stall())
    done = cli.run(*limit.split())
    assert (done.returncode, limit.split()[0] in done.stderr) == (1, True), done.stderr


def test_images_and_mcp_servers_reach_the_model(cli, scripted_model):
    (cli.repo / "shot.png").write_bytes(PNG)
    server = {"command": sys.executable, "args": ["-m", "code_agent.testing.mcp_server"]}
    (cli.repo / "servers.json").write_text(json.dumps({"mcpServers": {"test": server}}))
    scripted_model.script(call("test.echo", text="from the server"), say("ok"))
    with web_server(cli.repo) as (url, _):
        cli.run("--image", "shot.png", "--image", f"{url}/shot.png", "--mcp", "servers.json")
    request = scripted_model.ledger[-1]
    assert request.images == [f"data:image/png;base64,{base64.b64encode(PNG).decode()}"] * 2
    assert request.tool_results == ["from the server"]


def test_the_output_is_alone_on_standard_output_or_in_the_last_event(cli, scripted_model):
    (cli.repo / "schema.json").write_text('{"type": "array", "items": {"type": "string"}}')
    answer = ["caf\xe9\x7f"]
    scripted_model.script(call("StructuredOutput", value=answer), say("Done\x7f."), repeat=True)
    done = cli.run("--output-schema", "schema.json")
    assert (json.loads(done.stdout), "Completed after" in done.stderr) == (answer, True)
    lines = cli.run("--output-schema", "schema.json", "--json").stdout.splitlines()
    assert [event_json().validate_json(line) for line in lines][-1].phase == "completed"
    assert json.loads(lines[-1])["output"] == answer


def test_sub_agents_that_speak_at_once_keep_their_own_lines(cli, scripted_model):
    for side in ("Left", "Right"):
        words = say(f"{side} one\n{side} two", chunks=12, delay=0.02)
        scripted_model.script([words, shell(f"echo {side}")], say(f"{side} report"), when=f"{side} job")
    scripted_model.script([call("Agent", prompt="Left job"), call("Agent", prompt="Right job")], say("Done."))
    lines = cli.run().stdout.splitlines()
    assert [line for line in lines if not line.startswith("    [agent ")][:3] == [
        *("> Agent 1: Left job", "> Agent 2: Right job", "Done.")
    ]
    for margin, side in (("    [agent 1] ", "Left"), ("    [agent 2] ", "Right")):
        own = [line.removeprefix(margin) for line in lines if line.startswith(margin)]
        assert [line for line in own if not line.startswith("<")] == [
            *(f"{side} one", f"{side} two", f"> Bash echo {side}", f"  | {side}", f"{side} report")
        ]


def test_a_chain_in_the_config_file(cli, scripted_model, tmp_path):
    (tmp_path / "more").mkdir()
    cli.config(
        'adapter = ["native", {adapter = "claude", tools.deny = ["Bash(rm:*)"]}]\n'
        f'additional_directories = ["{tmp_path}/more"]\n'
        f'tools = {{deny = ["Bash(touch:*)"], auto_approve = ["Edit(/{tmp_path}/a)"]}}'
    )
    files = [tmp_path / name for name in ("more/x", "a", "b")]
    steps = [write(file, "x") for file in files]
    scripted_model.script(shell("rm app.py"), fail(401, "Bad key."), shell("touch no"), *steps, say("ok"))
    done = cli("run", "x", "--auto-approve", "Edit(../b)")
    assert "[switching] to claude, after: " in done.stdout and " on claude: " in done.stdout
    assert [file.exists() for file in files] == [True] * 3
    for rule in ("rm", "touch"):
        assert f"take 'Bash({rule}:*)' out of tools.deny in the config file" in done.stderr
    assert "or pass --adapter" in cli("run", "x", "--model", "gpt-5").stderr
    assert "uses native, then claude" in cli("doctor").stdout
    done = cli("doctor", ANTHROPIC_API_KEY=None, ANTHROPIC_BASE_URL=None)
    assert (done.returncode, "claude is not ready" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--max-turns 0", "whole number from 1"),
        ("--max-cost nan", "number above 0"),
        ("--image app.py", "not a PNG"),
        ("--mcp absent.json", "absent.json"),
        ("--output-schema app.py", "not valid JSON"),
    ],
)
def test_bad_input(cli, scripted_model, arguments, cause):
    done = cli.run(*arguments.split())
    assert (done.returncode, cause in done.stderr, scripted_model.ledger) == (2, True, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output-schema huge.json", "larger than 1 MB"),
        ("--mcp huge.json", "larger than 1 MB"),
        ("--mcp a.json --mcp b.json", "given twice"),
        ("--include-ignored .venv", "--isolation worktree"),
        ("--mode permissive --no-network", "cannot close the network"),
    ],
)
def test_a_flag_that_cannot_hold_is_refused(cli, scripted_model, flags, message):
    with (cli.repo / "huge.json").open("wb") as file:
        file.truncate(3 * 2**30)
    done = cli.run(*flags.split())
    assert (done.returncode, message in done.stderr, len(scripted_model.ledger)) == (2, True, 0), done.stderr
