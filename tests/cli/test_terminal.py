import re
import time

import pytest

from code_agent.testing import edit, say, shell, stall, write

QUESTION = "[y]es, [n]o, [a]lways: "


def test_text_streams_and_the_diff_is_coloured(cli, scripted_model):
    scripted_model.script(edit("app.py", "old\n", "new\n"), [say("So far"), stall()])
    terminal = cli.terminal()
    terminal.expect("So far")
    assert b"\x1b[31m  -old\x1b[0m" in terminal.raw
    assert b"\x1b[32m  +new\x1b[0m" in terminal.raw


def test_no_text_reaches_the_terminal_as_control_codes_or_markup(cli, scripted_model):
    odd = "[bold]:smile:\x1b]0;t\x07\x1b[8m\x9b\r\u202e"
    scripted_model.script(
        [say(odd, chunks=30), write(odd, odd), shell(f"cat ./*smile*; : '{odd}'")], say("Done.")
    )
    terminal = cli.terminal(NO_COLOR="1")
    assert terminal.wait() == 0
    assert terminal.text.replace("\n", "").isprintable()
    assert b"\x1b[8m" not in terminal.raw
    shown = r"[bold]:smile:\x1b]0;t\x07\x1b[8m\x9b"
    for start in ("", "> Write ", "  added ", "  +", "  | "):
        assert f"\n{start}{shown}" in f"\n{terminal.text}"


def test_many_deltas_arrive_whole(cli, scripted_model):
    text = "".join(f"{number} " for number in range(20_000))
    scripted_model.script(say(text, chunks=20_000))
    terminal = cli.terminal()
    assert terminal.wait() == 0
    assert terminal.text.startswith(f"{text}\n")


def test_yes_no_and_always(cli, scripted_model):
    scripted_model.script(*(write(name, "x") for name in "abcde"), say("ok"))
    terminal = cli.terminal("--mode", "strict")
    for keys in ("y\n", "what\n", "no\n", "\x04", "A\n"):
        terminal.expect(QUESTION)
        terminal.type(keys)
    assert terminal.wait() == 0
    assert [name for name in "abcde" if (cli.repo / name).exists()] == ["a", "d", "e"]
    assert "To allow" not in terminal.text


def test_the_question_shows_all_of_the_call_and_ignores_earlier_typing(cli, scripted_model):
    command = f"touch made {'x' * 400}\n# \\r \r\u200b"
    lines = "".join(f"line {number}\n" for number in range(300))
    scripted_model.script(shell(command, escalate=True), edit("app.py", "old\n", lines), say("ok"))
    terminal = cli.terminal("--mode", "strict")
    terminal.type("y\n")
    terminal.expect(f"command (2 lines, with backslash escapes):\n  | touch made {'x' * 400}\n")
    terminal.expect("  | # \\\\r \\r\\u200b\n")
    terminal.expect("Asked because it asks to leave the sandbox.")
    terminal.expect(QUESTION)
    time.sleep(0.3)
    terminal.type("n\n")
    terminal.expect("  | -old\n" + re.sub("(?m)^line", "  | +line", lines))
    terminal.expect(QUESTION)
    assert not (cli.repo / "made").exists()


def test_ctrl_c_at_the_question(cli, scripted_model):
    scripted_model.script(write("made", "x"))
    terminal = cli.terminal("--mode", "strict")
    terminal.expect(QUESTION)
    terminal.type("\x03")
    assert terminal.wait() == 130
    assert "Cancelled after" in terminal.text
    assert not (cli.repo / "made").exists()


@pytest.mark.parametrize("half_typed", ["", "y"])
def test_a_question_times_out_and_the_next_one_starts_afresh(cli, scripted_model, half_typed):
    cli.config("approval_timeout = 2")
    scripted_model.script(write("a", "x"), write("b", "x"), say("ok"))
    terminal = cli.terminal("--mode", "strict")
    terminal.expect(QUESTION)
    terminal.type(half_typed)
    terminal.expect("no answer came in time")
    terminal.expect(QUESTION)
    terminal.type("\n" if half_typed else "y\n")
    assert terminal.wait() == 0
    assert [(cli.repo / name).exists() for name in "ab"] == [False, not half_typed]
