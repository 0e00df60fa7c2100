import re
import signal

import pytest

from code_agent.testing import edit, read, say, shell, stall, write

READY = "\x1b[?2004h"  # the editor asks for bracketed paste once it has the terminal


def chat(cli, *arguments, **env):
    return cli.on_terminal("chat", *arguments, PROMPT_TOOLKIT_NO_CPR="1", **env)


def send(terminal, keys, *expected):
    terminal.expect(READY)
    terminal.type(keys + "\r")
    for text in expected:
        terminal.expect(text)


@pytest.mark.parametrize(
    ("first", "second"), [("claude", "codex"), ("codex", "native"), ("native", "claude")]
)
def test_turns_commands_and_another_vendor(cli, scripted_model, first, second):
    scripted_model.script(
        edit("app.py", "old\n", "new\n"), say("Edited."), read("secret"), say("Still here.")
    )
    (cli.repo / "secret").write_text("hidden words")
    terminal = chat(cli, "--adapter", first, "--deny", "Read(secret)")
    send(terminal, "Remember the pelican", "Edited.", f"on {first}")
    send(terminal, "/diff", "-old\n+new\n")
    send(terminal, f"/use {second}", f"Now using {second}")
    send(terminal, "Go on", "Still here.", f"on {second}")
    assert (
        "pelican" in scripted_model.ledger[-1].text and "hidden words" not in scripted_model.ledger[-1].text
    )
    send(terminal, "/cost", f"In all: 2 turns, {scripted_model.usage.input_tokens:,} tokens in")
    send(terminal, "/undo", "undone app.py")
    assert (cli.repo / "app.py").read_text() == "old\n"
    send(terminal, "/diff", "No changes.")
    send(terminal, "/exit")
    assert terminal.wait() == 0
    assert len(cli("sessions", "--json").stdout.splitlines()) == 1


def test_pastes_slashes_resume_and_clear(cli, scripted_model):
    scripted_model.script(say("Heard."), repeat=True)
    terminal = chat(cli, "--adapter", "native")
    send(terminal, "/help", "/undo", "type //")
    send(terminal, "/etc/hosts is odd", 'Unknown command "/etc/hosts"')
    send(terminal, "/clear it all", "takes nothing")
    send(terminal, "/undo", "Nothing to undo.")
    for keys in ("//etc/hosts", "\x1b[200~one\r/exit\x1b[201~", "two\rthree", "four\x1b\rfive"):
        send(terminal, keys, "Completed")
    said = [each.user_parts[-1] for each in scripted_model.ledger]
    assert said == ["/etc/hosts", "one\n/exit", "two\nthree", "four\nfive"]
    terminal.expect(READY)
    terminal.type("\x04")
    assert terminal.wait() == 0
    terminal = chat(cli, "--resume", re.search(r"chat --resume (\S+)", terminal.text)[1])
    send(terminal, "again", "Completed")
    assert "three" in scripted_model.ledger[-1].user_text
    send(terminal, "/clear", "new session")
    send(terminal, "afresh", "Completed")
    assert "three" not in scripted_model.ledger[-1].user_text


def test_approvals_ctrl_c_and_control_codes(cli, scripted_model):
    odd = "[bold]<b>\x1b]0;t\x07\x1b[8m"
    scripted_model.script(write("a", odd), write("b", "x"), [say(odd + "wait"), stall()], write("c", "x"))
    terminal = chat(cli, "--adapter", "native", "--mode", "strict")
    send(terminal, "Work")
    for answer in "yn":
        terminal.expect("[a]lways: ")
        terminal.type(answer + "\r")
    terminal.expect("wait")
    terminal.type("\x03")
    terminal.expect("Cancelled")
    send(terminal, "More", "[a]lways: ")
    terminal.type("\x03")
    terminal.expect("Cancelled")
    terminal.expect(READY)
    terminal.type("dropped\x03")
    send(terminal, "/diff", r"+[bold]<b>\x1b]0;t\x07\x1b[8m")
    assert b"\x1b[8m" not in terminal.raw and b"\x1b]0" not in terminal.raw
    assert [name for name in "abc" if (cli.repo / name).exists()] == ["a"]
    terminal.expect(READY)
    terminal.process.send_signal(signal.SIGTERM)
    assert terminal.wait() == 130


def test_a_failed_switch_changes_nothing(cli, scripted_model):
    scripted_model.script(say("Heard."), repeat=True)
    terminal = chat(cli, "--adapter", "native", "--model", "gpt-5.5", ANTHROPIC_API_KEY=None)
    send(terminal, "pelican", "Completed")
    send(terminal, "/use codx", 'did you mean "codex"', "Still using native")
    send(terminal, "/use claude", "ANTHROPIC_API_KEY", "Still using native")
    send(terminal, "again", "on native")
    assert "pelican" in scripted_model.ledger[-1].user_text


def test_a_switch_keeps_the_rules_but_not_the_key(cli, scripted_model):
    key = "sk-only-for-the-first-vendor"
    config = cli.config(f"""adapter = [
        {{adapter = "native", model = "gpt-5.5", api_key = "{key}", tools.deny = ["Bash(touch:*)"]}},
        {{adapter = "claude", permission_mode = "permissive"}},
    ]""")
    scripted_model.script(shell("touch made"), write("../outside", "x"), say("Heard."))
    terminal = chat(cli, "--adapter", "native")
    terminal.expect("/help")
    config.write_text("not TOML any more")
    send(terminal, "/use claude", "Now using claude")
    send(terminal, "Work", "[a]lways: ")
    terminal.type("n\r")
    terminal.expect("Heard.")
    assert not (cli.repo / "made").exists() and not (cli.repo.parent / "outside").exists()
    assert key not in {each.api_key for each in scripted_model.ledger}


def test_no_terminal(cli):
    done = cli("chat")
    assert done.returncode == 2 and "needs a terminal" in done.stderr
