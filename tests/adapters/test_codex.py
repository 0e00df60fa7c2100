"""What is particular to Codex's tools, on the real binary."""

import os
import shutil
from importlib.metadata import entry_points

import pytest

from code_agent import Allow, CodexAgent, create_agent
from code_agent.testing import call, edit, patch, say, shell, write
from code_agent.testing.steps import Call
from code_agent_codex import dynamic_tools, patches, settings

both_modes = pytest.mark.parametrize("model", [None, "gpt-5.5"], ids=["code-mode", "direct"])


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/a.txt").write_text("one\ntwo\n")
    return tmp_path / "repo"


@pytest.fixture
async def run(scripted_model, repo):
    async with create_agent(CodexAgent()) as agent:

        async def run(*replies, **options):
            scripted_model.script(*replies, say("Done"))
            task = await agent.run("Go", repo_path=repo, **options)
            run.events = [event async for event in task.stream]
            run.calls = [(each.name, each.input) for each in run.events if each.type == "tool_call"]
            run.results = [each for each in run.events if each.type == "tool_result"]
            run.told = "\n".join(scripted_model.ledger[-1].tool_results) if scripted_model.ledger else ""
            return await task.wait()

        yield run


def script(source):
    return Call("exec", {"input": source})


@both_modes
async def test_a_patch_is_reported_file_by_file(run, repo, model):
    (repo / "gone").write_text("x\n")
    (repo / "old").write_text("x\n")
    text = """*** Add File: new
+fresh
*** Update File: a.txt
@@
 one
-two
+2
*** Delete File: gone
*** Update File: old
*** Move to: moved
@@
-x
+y"""
    result = await run(patch(text), model=model)

    assert result.status == "completed"
    assert {path.name: path.read_text() for path in repo.iterdir()} == {
        "new": "fresh\n",
        "a.txt": "one\n2\n",
        "moved": "y\n",
    }
    assert [(name, os.path.basename(given["file_path"])) for name, given in run.calls] == [
        ("Write", "new"),
        ("Edit", "a.txt"),
        ("Edit", "gone"),
        ("Edit", "old"),
        ("Write", "moved"),
    ]
    assert (run.calls[1][1]["old_string"], run.calls[1][1]["new_string"]) == ("one\ntwo", "one\n2")
    assert [each.is_error for each in run.results] == [False] * 5


@both_modes
async def test_one_denied_file_stops_the_whole_patch_and_the_model_hears_why(run, repo, model):
    text = "*** Add File: first\n+x\n*** Add File: locked\n+x\n*** Add File: last\n+x"
    await run(patch(text), model=model, tools={"deny": ["Edit(locked)"]})

    assert os.listdir(repo) == ["a.txt"]
    assert "Edit(locked)" in run.told
    assert len(run.results) == 3 and all(each.is_error for each in run.results)


@pytest.mark.parametrize("rule", ["Edit(a.txt)", "Edit(b.txt)", "Read(a.txt)"])
async def test_a_move_is_judged_at_both_ends(run, repo, rule):
    await run(patch("*** Update File: a.txt\n*** Move to: b.txt\n@@\n one"), tools={"deny": [rule]})

    assert os.listdir(repo) == ["a.txt"]
    assert rule in run.told


@both_modes
async def test_a_patch_that_does_not_fit_is_an_error_with_codexs_reason(run, model):
    await run(edit("a.txt", "three", "3"), patch("junk"), model=model)

    assert [each.is_error for each in run.results] == [True, True]
    assert "Failed to find expected lines" in run.results[0].output
    assert "junk" in run.results[1].output


async def test_an_approver_can_rewrite_a_patch(run, repo):
    def approve(request):
        change = (
            {"file_path": "other", "content": "mine\n"} if request.name == "Write" else {"new_string": "II"}
        )
        return Allow(input={**request.input, **change})

    await run(
        write("new", "theirs\n"), edit("a.txt", "two", "2"), permission_mode="strict", on_approval=approve
    )

    assert {path.name: path.read_text() for path in repo.iterdir()} == {
        "other": "mine\n",
        "a.txt": "one\nII\n",
    }


async def test_a_path_that_codex_reads_otherwise_is_not_written(run, repo):
    # The file system follows the link before `..`, and Codex cancels the two out.
    (repo / "deep/er").mkdir(parents=True)
    (repo / "link").symlink_to("deep/er")
    await run(write("link/../../escaped", "x\n"))

    assert not (repo.parent / "escaped").exists()
    assert run.results[0].is_error


async def test_without_the_hook_a_patch_is_stopped_and_the_task_fails(run, repo, monkeypatch):
    real = settings.thread
    monkeypatch.setattr(settings, "thread", lambda setup, **rest: real(setup, **rest | {"hooks": {}}))
    result = await run(write("new", "x\n"))

    assert (result.status, result.error.code) == ("failed", "internal")
    assert not (repo / "new").exists()


async def test_patches_need_no_sandbox(run, repo, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/used\nexit 1\n')
    (tmp_path / "bin/bwrap").chmod(0o755)
    (tmp_path / "used").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    await run(edit("a.txt", "two", "2"), sandbox="external")

    assert (repo / "a.txt").read_text() == "one\n2\n"
    assert str(repo) not in (tmp_path / "used").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"one\r\ntwo\r\nthree\r\n", b"one\r\n2\r\nthree\r\n"),
        (b"\xef\xbb\xbfone\ntwo\n", b"\xef\xbb\xbfone\n2\n"),
        (b"two\nend", b"2\nend\n"),
        (b"caf\xe9\ntwo\n", b"caf\xe9\ntwo\n"),
    ],
)
async def test_what_a_patch_does_to_unusual_files(run, repo, before, after):
    (repo / "a.txt").write_bytes(before)
    await run(edit("a.txt", "two", "2"))

    assert (repo / "a.txt").read_bytes() == after
    assert run.results[0].is_error == (before == after)


def test_an_indented_header_is_context_only_within_an_update():
    text = "*** Begin Patch\n*** Add File: a\n+x\n  *** Update File: b\n *** Delete File: c\n*** End Patch"
    assert [(each.verb, each.path) for each in patches.parse(text)] == [("Add", "a"), ("Update", "b")]


@both_modes
async def test_a_patch_in_a_here_document_runs_as_a_sandboxed_command(run, repo, model):
    command = "cd . && apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: new\n+x\n*** End Patch\nEOF"
    await run(shell(command), model=model, permission_mode="strict")
    assert not (repo / "new").exists()

    await run(shell(command), model=model)
    assert (repo / "new").read_text() == "x\n"


async def test_the_shell_takes_the_other_arguments_of_codexs_own(run, repo):
    (repo / "sub").mkdir()
    extras = {"yield_time_ms": 10, "max_output_tokens": 5, "tty": False, "sandbox_permissions": "use_default"}
    await run(call("shell", cmd="pwd", workdir="sub", **extras))

    assert run.calls == [("Bash", {"command": "pwd", "workdir": "sub"})]
    assert f"{repo}/sub" in run.told


async def test_a_model_with_no_apply_patch_is_lent_write_and_edit(run, repo, scripted_model):
    await run(write("new", "no newline"), model="qwen3")
    assert (repo / "new").read_text() == "no newline"
    assert "apply_patch" not in scripted_model.ledger[0].tools

    await run(model="openai/gpt-5.5-dated")
    assert {"apply_patch", "Write", "Edit"} & set(scripted_model.ledger[-1].tools) == {"apply_patch", "Edit"}


@both_modes
async def test_codexs_own_tools_are_off_or_blocked(run, scripted_model, model):
    await run(call("list_mcp_resources"), model=model, tools={"allow": ["Read"]})

    unremovable = {"list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"}
    unremovable |= {"apply_patch", "exec", "wait", "send_message_to_user_async"}
    assert set(scripted_model.ledger[0].tools) - unremovable == {"Read"}
    assert "not available" in run.told
    assert "<permission" not in scripted_model.ledger[0].text


async def test_code_modes_javascript_reaches_neither_files_nor_network(run, repo, scripted_model):
    source = f"""
    text([typeof fetch, typeof require, typeof process, typeof Deno, typeof WebSocket].join());
    for (const name of ["node:fs", "{repo}/a.txt", "{scripted_model.url}/x.js"])
      try {{ await import(name); text("imported") }} catch {{ text("refused") }}
    """
    await run(script(source))

    assert "Defaults to 3600000 ms" in scripted_model.ledger[0].text
    assert run.told.split()[-4:] == [",".join(["undefined"] * 5), "refused", "refused", "refused"]


async def test_calls_made_at_once_in_code_mode_each_pass_the_gate(run, repo):
    source = """
    const add = name => tools.apply_patch(`*** Begin Patch\\n*** Add File: ${name}\\n+x\\n*** End Patch`);
    await Promise.allSettled([add("p"), add("locked"), tools.shell({cmd: "touch s"}), add("q")]);
    """
    await run(script(source), tools={"deny": ["Edit(locked)"]})

    assert sorted(os.listdir(repo)) == ["a.txt", "p", "q", "s"]
    assert sorted(each.is_error for each in run.results) == [False, False, False, True]


@both_modes
async def test_what_a_post_hook_adds_reaches_the_model_after_a_patch(run, scripted_model, model):
    def remark(payload):
        return {"hookSpecificOutput": {"additionalContext": "Now run the linter"}}

    hooks = {"PostToolUse": [{"hooks": [remark]}]}
    await run(write("new", "x\n"), model=model, vendor={"openai": {"hooks": hooks}})

    assert "Now run the linter" in scripted_model.ledger[-1].text


async def test_compaction_is_announced_and_billed(run, scripted_model):
    vendor = {"openai": {"config": {"model_auto_compact_token_limit": 500}}}
    result = await run(shell("true"), say("A summary"), model="gpt-5.5", vendor=vendor)

    assert "compacting" in [each.phase for each in run.events if each.type == "status"]
    assert "".join(each.content for each in run.events if each.type == "token") == "Done"
    assert len(scripted_model.ledger) == 3
    assert result.usage.input_tokens == scripted_model.usage.input_tokens


def test_the_wheels_programs_are_registered():
    found = {entry.name: entry.load()() for entry in entry_points(group="code_agent.programs")}
    assert shutil.which(found["rg"]) and shutil.which(found["bwrap"])


def test_no_lent_tool_takes_a_name_that_codex_would_drop():
    names = dynamic_tools.offered_names(
        dict.fromkeys(["Bash", "shell", "wait", "a-b", "a_b", "mcp__x"]), patches=True
    )

    assert list(names) == ["shell", "tool__shell", "tool__wait", "tool__a_b", "a_b", "tool__mcp__x"]
