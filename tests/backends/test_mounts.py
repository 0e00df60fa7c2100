"""Backends beside the host's disk, named environments, and what is refused."""

import pickle
import subprocess
import sys

import pytest

from code_agent import (
    ClaudeCodeAgent,
    CodeAgentError,
    CodexAgent,
    CompositeBackend,
    ConfigError,
    ConflictError,
    FilesystemBackend,
    NativeAgent,
    PersistentBackend,
    StateBackend,
    UnsupportedError,
    create_agent,
)
from code_agent._runtime.gate import BadInput
from code_agent.backends.mounts import Mounts
from code_agent.permissions.calls import Call
from code_agent.testing import call, read, say, shell, write


async def test_a_route_beside_the_repo(run, agent, repo):
    memories = PersistentBackend(repo / "memories.db")
    memories.write("secret.md", "needle in a secret\n")
    result = await run(
        write("/memories/a.md", "needle\n"),
        shell("echo made > made.txt; cat memories.db"),
        call("Grep", pattern="needle", path="/memories"),
        call("Copy", file_path="host.txt", destination="/memories/host.txt"),
        write("/memories/../escaped.txt", ""),
        backend=CompositeBackend(FilesystemBackend(), {"/memories/": memories}),
        tools={"deny": ["Read(/memories/secret.md)"]},
    )
    assert "in a secret" not in result.tool_calls[1].output
    assert result.tool_calls[2].output == "/memories/a.md"
    assert "outside the backend's root" in result.tool_calls[4].output
    assert [file.path for file in result.files] == ["made.txt", "/memories/a.md", "/memories/host.txt"]
    assert b"made.txt" in result.patch
    assert b"memories" not in result.patch

    with pytest.raises(ConfigError, match="Nothing was undone"):
        await agent.sessions.undo(repo_path=repo)
    assert (repo / "made.txt").exists()
    (repo / "made.txt").write_text("later\n")
    with pytest.raises(ConflictError):
        await result.undo()
    assert len(memories.files) == 3
    (repo / "made.txt").write_text("made\n")
    await result.undo()
    assert (list(memories.files), (repo / "made.txt").exists()) == (["secret.md"], False)
    assert await agent.sessions.undo(repo_path=repo) == []


async def test_a_routes_file_that_is_too_large_for_a_patch_is_named(agent, repo, scripted_model, monkeypatch):
    monkeypatch.setattr("code_agent._workspace.sizes.MAX_FILE_BYTES", 100)
    scripted_model.script(write("/data/big.csv", "x" * 101), say("Done."))
    backend = CompositeBackend(FilesystemBackend(), {"/data/": StateBackend()})
    task = await agent.run("Go", repo_path=repo, backend=backend)
    [warning] = [event async for event in task.stream if event.type == "error"]
    assert (warning.code, (await task.wait()).status) == ("limit", "completed")
    assert "lacks the content of data/big.csv" in warning.message


async def test_the_hosts_links_do_not_change_a_verdict(run, repo):
    (repo / "open").symlink_to("closed")
    (repo / "shut").symlink_to("free")
    backend = StateBackend()
    result = await run(
        [write(repo / name, "x") for name in ("open", "closed", "shut", "free")],
        backend=backend,
        tools={"deny": [f"Edit(/{repo}/closed)", f"Edit(/{repo}/shut)"]},
    )
    assert [each.denied for each in result.tool_calls] == [False, True, True, False]
    assert [f"/{file.path}" for file in result.files] == [f"{repo}/free", f"{repo}/open"]
    assert not (repo / "free").exists()


async def test_a_rooted_folder_follows_no_link_and_keeps_credentials_closed(run, repo, tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    monkeypatch.setenv("KUBECONFIG", str(root / "kube.yaml"))
    (root / "kube.yaml").write_text("made up")
    (root / "out").symlink_to(repo)
    (root / "alias").symlink_to("kube.yaml")
    result = await run(
        *[read("out/host.txt"), write("out/new.txt", ""), read("alias"), read("kube.yaml"), call("LS")],
        backend=FilesystemBackend(root),
    )
    got, put, alias, store, listed = (each.output for each in result.tool_calls)
    assert all("outside the backend's root" in each and str(root) not in each for each in (got, put))
    assert ("not followed" in alias, "credential store" in store, listed) == (True, True, "alias@\nout@")
    assert not (repo / "new.txt").exists()


async def test_no_undo_of_a_backends_change_reaches_the_host(run, agent, repo):
    result = await run(write("host.txt", "on the host\n"), shell("true"), backend=StateBackend())
    assert "cannot run commands" in result.tool_calls[1].output
    with pytest.raises(ConfigError, match="in a backend"):
        await agent.sessions.undo(result.session_id)
    assert await agent.sessions.undo(repo_path=repo) == []
    with pytest.raises(CodeAgentError, match="original"):
        await pickle.loads(pickle.dumps(result)).undo()
    assert (repo / "host.txt").exists()


async def test_a_resumed_session_is_told_of_an_undo_in_a_route(run, scripted_model):
    backend = CompositeBackend(FilesystemBackend(), {"/memories/": StateBackend()})
    result = await run(write("/memories/a.md", "A"), backend=backend)
    await result.undo()
    await run(backend=backend, resume=result.session_id)
    assert "before you rely on them" in scripted_model.ledger[-1].text


async def test_a_rule_holds_by_a_files_real_path_too(run, sandbox, repo):
    (repo / "private").mkdir()
    (repo / "private/key").write_text("needle")
    box = await sandbox({"private/key": "needle"})
    result = await run(
        [read("private/key"), read("/box/private/key"), write("host.txt", ""), write("free", "")],
        [call("Grep", pattern="needle"), call("Grep", pattern="needle", environment="box")],
        backend={"folder": FilesystemBackend(repo), "box": box},
        tools={
            "deny": ["Bash", f"Read(/{repo}/private)", f"Read(/{box.folder}/private)"],
            "ask": [f"Edit(/{repo}/host.txt)"],
        },
    )
    assert [each.denied for each in result.tool_calls[:4]] == [True, True, True, False]
    assert [each.output for each in result.tool_calls[4:]] == ["No matches."] * 2


async def test_routes_in_a_rooted_folder(run, repo):
    (repo / "host.txt").chmod(0o600)
    routes = {"/mnt/notes": (notes := PersistentBackend(repo / "notes.db"))}

    def note() -> str:
        notes.write("a", "needle")
        return "Done."

    result = await run(
        call("note"),
        call("Grep", pattern="needle", path="/mnt"),
        call("Move", file_path="host.txt", destination="sub/moved"),
        backend=CompositeBackend(FilesystemBackend(repo), routes),
        custom_tools=[note],
    )
    assert result.tool_calls[1].output == "mnt/notes/a"
    assert [file.path for file in result.files] == ["mnt/notes/a", "sub/moved"]
    assert (repo / "sub/moved").stat().st_mode & 0o777 == 0o600
    await result.undo()
    assert ((repo / "host.txt").stat().st_mode & 0o777, notes.files) == (0o600, {})


async def test_a_path_is_not_taken_for_another_environments(sandbox, repo):
    box = await sandbox({"a": ""})
    box.folder = "/workspace"
    mounts = Mounts(
        {"box": CompositeBackend(box, {"/notes": StateBackend()}), "workspace": StateBackend()}, repo, {}
    )

    def address(name, **input):
        return mounts.address(Call("id", name, input, name)).input

    assert address("Read", file_path="/workspace/a") == {"file_path": "/workspace/a"}
    assert address("Read", file_path="/workspace/a", environment="box") == {"file_path": "/box/a"}
    with pytest.raises(BadInput, match="Only the file tools"):
        address("Bash", command="pwd", workdir="notes")


async def test_a_failed_undo_puts_back_what_it_took(run):
    class Full(StateBackend):
        def write(self, path, data, kind=None):
            if kind and data == b"old":
                raise OSError("The disk is full.")
            super().write(path, data, kind)

    backend = Full({"a": "old"})
    result = await run([write("a", "new"), write("b", "new")], backend=backend)
    with pytest.raises(CodeAgentError, match="full"):
        await result.undo()
    assert backend.files == {"a": b"new", "b": b"new"}


async def test_a_file_too_large_for_a_patch_is_named_and_not_read(run, tmp_path):
    (root := tmp_path / "root").mkdir()
    with open(root / "huge.bin", "wb") as file:
        file.truncate(2**40)

    result = await run(call("Delete", file_path="huge.bin"), write("a", "1"), backend=FilesystemBackend(root))

    assert [(file.path, file.change) for file in result.files] == [("a", "added"), ("huge.bin", "deleted")]
    assert ["huge.bin" in event.message for event in run.events if event.type == "error"] == [True]
    with pytest.raises(ConfigError, match=r"lacks the content of huge\.bin"):
        await result.undo()
    assert (root / "a").read_text() == "1"


async def test_a_long_result_names_no_file_of_the_hosts(run, scripted_model):
    await run(
        call("Grep", pattern="x", output_mode="content"),
        backend=StateBackend({"a": "x is long enough\n" * 200}),
        vendor={"native": {"max_result_tokens": 100}},
    )
    assert "ask for less at once" in scripted_model.ledger[-1].text


async def test_a_conversation_and_its_sub_agents_keep_the_backend(agent, scripted_model):
    backend, agents = StateBackend(), {"aide": {"description": "Helps.", "prompt": "Help."}}
    delegate = call("Agent", subagent_type="aide", prompt="Write.", description="Write")
    scripted_model.script(write("a", "1"), say("A."), delegate, write("b", "2"), say("B."), say("C."))
    async with agent.conversation(backend=backend, agents=agents) as conversation:
        results = [await conversation.prompt(text) for text in ("One.", "Two.")]
    assert [[file.path for file in each.files] for each in results] == [["a"], ["b"]]
    assert backend.files == {"a": b"1", "b": b"2"}


async def test_named_environments(run, sandbox, scripted_model):
    build, test, docs = await sandbox(name="b"), await sandbox(name="t"), StateBackend({"key.pem": "x"})
    result = await run(
        shell("echo one > same.txt"),
        call("Bash", command="echo two > same.txt; pwd", environment="test"),
        call("Write", file_path="same.txt", content="three\n", environment="docs"),
        call("Read", file_path=f"{test.folder}/same.txt", environment="test"),
        call("Grep", pattern=".", path="/docs"),
        call("Bash", command="rm same.txt", environment="test"),
        call("Bash", command="true", environment="docs"),
        call("Read", file_path="/docs/key.pem"),
        call("Read", file_path="same.txt", environment="prod"),
        call("Read", file_path="../build/same.txt", environment="docs"),
        call("Read", file_path="/build/same.txt", environment="docs"),
        shell("touch x; rm x"),
        backend={"build": build, "test": test, "docs": docs},
        tools={"deny": ["test:Bash(rm:*)", "docs:Read(*.pem)"]},
    )
    calls = result.tool_calls
    assert [each.output for each in (calls[1], *calls[3:5])] == [
        f"{test.folder}\n",
        "     1\ttwo",
        "/docs/same.txt",
    ]
    assert [each.denied for each in calls[5:]] == [True] * 3 + [False] * 4
    assert [each.is_error for each in calls[8:]] == [True, True, True, False]
    assert "use one of build, test, docs" in calls[8].output
    assert {file.path: file.hunks[0].lines for file in result.files} == {
        "build/same.txt": ["+one"],
        "docs/same.txt": ["+three"],
        "test/same.txt": ["+two"],
    }
    [bash] = (tool for tool in scripted_model.ledger[0].body["tools"] if tool["name"] == "Bash")
    assert bash["parameters"]["properties"]["environment"]["enum"] == ["build", "test"]
    await result.undo()
    assert list(docs.files) == ["key.pem"]


async def test_the_host_as_an_environment(run, sandbox, repo):
    result = await run(
        shell("touch here"),
        call("Copy", file_path="host.txt", destination="/box/sub/in.txt"),
        call("Bash", command="cat in.txt", workdir="/box/sub"),
        call("Copy", file_path="/box/sub/in.txt", destination="back.txt"),
        backend={"host": FilesystemBackend(), "box": await sandbox()},
        tools={"deny": ["host:Bash"]},
    )
    assert (result.tool_calls[0].denied, result.tool_calls[2].output) == (True, "on the host\n")
    assert [file.path for file in result.files] == ["back.txt", "/box/sub/in.txt"]
    assert not (repo / "here").exists()


@pytest.mark.parametrize(
    "chain",
    [
        lambda backend: ClaudeCodeAgent(backend=backend),
        lambda backend: [NativeAgent(backend=backend), CodexAgent()],
        lambda backend: [CodexAgent(), NativeAgent(backend=backend)],
    ],
)
async def test_a_vendor_adapter_refuses_a_backend(scripted_model, chain):
    with pytest.raises(UnsupportedError, match="cannot take a backend"):
        await create_agent(chain(StateBackend())).run("Go.")


async def test_what_cannot_hold_is_refused(agent, repo):
    state = StateBackend()
    for options in ({"isolation": "worktree"}, {"additional_directories": [repo]}, {"team": True}):
        with pytest.raises(UnsupportedError, match=next(iter(options))):
            await agent.run("Go.", backend=state, **options)
    for message, make in {
        "must be a backend": lambda: {"backend": StateBackend},
        "names no environment": lambda: {"backend": {}},
        "use CompositeBackend": lambda: {"backend": {"/memories/": state}},
        "two places": lambda: {"backend": {"a": state, "b": state}},
        "its own": lambda: {"backend": {"a": FilesystemBackend(repo), "b": FilesystemBackend(repo)}},
        "first environment": lambda: {"backend": {"a": state, "b": FilesystemBackend()}},
        "absolute folder": lambda: {"backend": CompositeBackend(state, {"memories": StateBackend()})},
        "overlaps": lambda: {"backend": CompositeBackend(FilesystemBackend(), {f"{repo}/m/": state})},
        "not a folder": lambda: {"backend": FilesystemBackend(repo / "missing")},
        'did you mean "box"': lambda: {"backend": {"box": state}, "tools": {"deny": ["bux:Edit"]}},
        "only Bash and": lambda: {"backend": {"box": state}, "tools": {"deny": ["box:WebFetch"]}},
    }.items():
        with pytest.raises(ConfigError, match=message):
            await agent.run("Go.", **make())
    with pytest.raises(ConfigError, match="differ in backend"):
        await create_agent([NativeAgent(), NativeAgent(backend=state)]).run("Go.")


def test_only_the_hosts_backend_is_imported_by_default():
    code = "import sys, code_agent._runtime.run, code_agent_native; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.rpartition(".")[2] for name in loaded if ".backends." in name or "native.sandbox" in name}
    assert ours == {"protocol", "folder", "filesystem"}
