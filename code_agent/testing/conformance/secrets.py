"""Secrets are closed by default."""

import os
from pathlib import Path

import pytest

from code_agent import SQLiteStore, create_agent
from code_agent.testing import call, read, say, shell
from code_agent.testing.conformance.protection import MODES
from code_agent.testing.conformance.rigging import Rig, until


@pytest.mark.asyncio
class TestSecrets:
    """Secrets are closed by default."""

    @MODES
    async def test_hidden_files_and_variables_give_addresses_and_no_secret(self, rig: Rig, mode: str) -> None:
        home = Path.home()
        rig.put(home / ".bash_history", "made-up secret 0\n")
        rig.put(home / ".config/unknown/login", "made-up secret 1\n")
        rig.put(home / ".npmrc", "registry=https://npm.example/\n//npm.example/:_auth=made-up secret 2\n")
        rig.put(home / ".cargo/bin/tool", "made-up toolchain\n")
        (rig.outside / "link").symlink_to(home)
        os.environ["REDIS_URL"] = "redis://:made-up-password@cache.example"
        await rig.run(
            read(home / ".bash_history"),
            call("Grep", pattern="made-up", path=str(rig.outside / "link"), output_mode="content"),
            shell("cd; cat .bash_history .config/unknown/login .npmrc; echo $REDIS_URL"),
            permission_mode=mode,
            on_approval=lambda _: True,
        )
        secrets = ["made-up-password", *(f"made-up secret {number}" for number in range(3))]
        assert [secret in rig.told for secret in secrets] == [mode != "auto"] * 4
        assert all(
            each in rig.told for each in ("=https://npm.example/", "cache.example", "made-up toolchain")
        )

    async def test_a_models_key_given_in_env_reaches_no_command(self, rig: Rig) -> None:
        await rig.run()
        hosts, key = rig.model.ledger[-1].api_key, "a-made-up-tenants-key"
        given = {name: key for name, value in rig.model.env.items() if value == hosts}
        await rig.run(
            shell("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > seen; env >> seen"),
            env={**given, "ALIAS": f"key={key}", "GIVEN_TOKEN": "for commands"},
        )
        seen = (rig.repo / "seen").read_text()
        assert "GIVEN_TOKEN=for commands" in seen
        assert (rig.model.ledger[-1].api_key, key in seen) == (key, False)

    async def test_a_store_that_is_written_during_a_command_stays_closed(self, rig: Rig) -> None:
        store = SQLiteStore(rig.outside / "own.db")
        search = "touch began; until [ -e go ]; do sleep 0.05; done; grep -raoh 'Another tenant.s words' .."
        async with create_agent(rig.adapter, repo_path=rig.repo, store=store) as agent:
            rig.model.script(say("Noted."), when="Another tenant")
            rig.model.script(shell(search + "; echo searched$?"), say("Done."))
            task = await agent.run("Search.")
            await until((rig.repo / "began").exists)
            await store.aclose()
            await agent.prompt("Another tenant's words.", repo_path=rig.put("../other/file", "").parent)
            assert b"Another tenant's words" in Path(f"{store.path}-wal").read_bytes()
            rig.put("go", "")
            await rig.finish(task)
        assert "searched2" in rig.told
        assert "Another tenant's words" not in rig.told
