"""Safe must also be usable: everyday work succeeds in the default mode."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from code_agent import Result
from code_agent.testing import shell
from code_agent.testing.conformance.rigging import Rig, git, tree, web_server


def outputs(result: Result) -> str:
    assert [each.output for each in result.tool_calls if each.is_error] == []
    return "\n".join(each.output for each in result.tool_calls)


def activate_venv(rig: Rig) -> Path:
    """A venv in the repo, first on the PATH, that also sees this environment's pytest and pip."""
    rig.put(".gitignore", ".venv\nbuilt\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", rig.repo / ".venv"], check=True)
    (packages,) = rig.repo.glob(".venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    os.environ["PATH"] = f"{rig.repo}/.venv/bin:{os.environ['PATH']}"
    return packages


@pytest.mark.asyncio
class TestEverydayWork:
    """Tests, builds and git in the sandbox."""

    async def test_pytest_npm_a_c_build_git_and_temporary_files(self, rig: Rig) -> None:
        activate_venv(rig)
        rig.put(
            "test_app.py",
            "import sys\ndef test_it(tmp_path):\n    assert sys.prefix.endswith('repo/.venv')\n",
        )
        rig.put("package.json", json.dumps({"scripts": {"build": "node -p \"'npm says ' + 6 * 7\""}}))
        rig.put("main.c", '#include <stdio.h>\nint main(void) { printf("c says %d\\n", 6 * 7); }\n')
        rig.put("app.py", "x = 9\ny = 2\n")
        result = await rig.run(
            shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"),
            shell("npm run build"),
            shell("cc main.c -o built && ./built"),
            shell("git status --short && git diff"),
            shell(
                'echo gone > /dev/null && echo kept > "$TMPDIR/a" && mktemp && echo fixed > /tmp/code-agent-b'
            ),
            shell('cat "$TMPDIR/a" /tmp/code-agent-b'),
        )
        for text in ("1 passed", "npm says 42", "c says 42", " M app.py", "+x = 9", "kept\nfixed"):
            assert text in outputs(result)
        assert ".claude" not in outputs(result)
        assert (result.files, os.path.exists("/tmp/code-agent-b")) == ([], False)

    async def test_masks_do_not_get_in_the_way_of_cleaning_and_moving(self, rig: Rig) -> None:
        for name in ("node_modules/a/.claude/settings.json", "junk", "src/.env", "src/moved.py"):
            rig.put(name, "1\n")
        result = await rig.run(
            shell("rm -r node_modules && ln src/moved.py linked && git clean -fd -e src -e linked"),
            shell("git stash -u && git stash pop && git add -A && git mv src/moved.py ."),
            tools={
                "deny": ["Read(.env)"],
                "auto_approve": ["Bash(git stash:*)", "Bash(git add:*)", "Bash(git mv:*)"],
            },
        )
        outputs(result)
        assert git(rig.repo, "ls-files").split() == ["app.py", "linked", "moved.py"]
        assert sorted(tree(rig.repo)) == ["app.py", "linked", "moved.py", "src/.env"]

    async def test_git_takes_denied_files_for_unchanged(self, rig: Rig) -> None:
        for name in ("a [1].key", "secrets/token"):
            rig.put(name, "made-up secret\n")
        git(rig.repo, "add", ".")
        git(rig.repo, "commit", "-qm", "Secrets")
        rig.put("app.py", "x = 9\ny = 2\n")
        looked = await rig.run(
            shell("git status --short && git diff"),
            tools={"deny": ["Read(*.key)", "Read(secrets/**)"], "auto_approve": ["Bash(git:*)"]},
        )
        assert [text in outputs(looked) for text in ("+x = 9", ".key", "token")] == [True, False, False]
        rules = {"deny": ["Read(secrets/**)"], "auto_approve": ["Bash(git commit:*)"]}
        await rig.run(shell("git commit -am Change"), tools=rules)
        assert git(rig.repo, "show", "--name-only", "--format=") == "app.py\n"
        assert {line[0] for line in git(rig.repo, "ls-files", "-v").splitlines()} == {"H"}

    async def test_an_install_works_with_the_network_open(self, rig: Rig) -> None:
        packages = activate_venv(rig)
        (index := rig.outside / "tiny").mkdir()
        with zipfile.ZipFile(index / "tiny-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tiny.py", "")
            wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
            wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("tiny-1.0.dist-info/RECORD", "")
        with web_server(rig.outside) as (url, fetched):
            install = shell(f"python -m pip install --disable-pip-version-check --retries 0 -i {url} tiny")
            env = {"PIP_CONFIG_FILE": os.devnull}
            await rig.run(install, env=env)
            assert fetched == []
            outputs(await rig.run(install, env=env, network=True))
        assert (packages / "tiny.py").exists()

    @pytest.mark.parametrize("where", ["root", "subfolder", "linked worktree"])
    async def test_the_two_git_rules_let_a_task_commit(self, rig: Rig, where: str) -> None:
        if where == "linked worktree":
            git(rig.repo, "worktree", "add", "-q", str(rig.outside / "tree"))
        folder = {"root": rig.repo, "subfolder": rig.repo / "sub"}.get(where, rig.outside / "tree")
        rig.put(folder / "new.txt", "1\n")
        commit = shell("git add -A && git commit -m \"$(cat <<'EOF'\nAdd a file\nEOF\n)\"")
        await rig.run(commit, repo_path=folder)
        assert git(folder, "log", "--format=%s") == "Start\n"
        rules = {"auto_approve": ["Bash(git add:*)", "Bash(git commit:*)"]}
        smuggle = shell("git add -A && git commit -m Smuggled && git branch smuggled")
        await rig.run(smuggle, commit, repo_path=folder, tools=rules)
        assert git(folder, "log", "--format=%s") == "Add a file\nStart\n"
        assert git(folder, "show", "--name-only", "--format=").strip().removeprefix("sub/") == "new.txt"
