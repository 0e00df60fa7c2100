"""Whose key pays, and where it goes."""

import os
from typing import Any

import pytest

from code_agent import ConfigError, create_agent
from code_agent.adapter.accounts import Variables
from code_agent.options import parse_options
from code_agent.testing import ScriptedModel, say, shell
from code_agent.testing.conformance.rigging import Rig

_TENANT, _EARLIER = "made-up-key-of-a-tenant", "made-up-key-of-the-agent"


def _variables(rig: Rig) -> Variables:
    return rig.adapter.variables(rig.adapter.defaults)


@pytest.mark.asyncio
class TestAccounts:
    """Whose key pays, and where it goes."""

    async def test_a_key_in_env_pays_at_its_own_address_and_is_hidden(self, rig: Rig) -> None:
        names = _variables(rig)
        if not names.keys:
            return  # the adapter reads no variable
        with ScriptedModel() as theirs:
            theirs.script(shell(f"env > seen; echo {_TENANT}"), say("Done."))
            address = os.environ[names.addresses[0]].replace(rig.model.url, theirs.url)
            earlier: dict[str, Any] = {"api_key": _EARLIER, "base_url": os.environ[names.addresses[0]]}
            async with create_agent(rig.adapter, repo_path=rig.repo, **earlier) as agent:
                env = {names.keys[0]: _TENANT, names.addresses[0]: address}
                result = await rig.finish(await agent.run("Go.", env=env))
        assert [request.api_key for request in theirs.ledger] == [_TENANT] * 2
        assert not rig.model.ledger
        assert "[key]" in result.tool_calls[0].output
        assert _TENANT not in (rig.repo / "seen").read_text()

    async def test_the_hosts_key_stands_in_for_no_empty_one_and_goes_to_no_address_in_env(
        self, rig: Rig
    ) -> None:
        names = _variables(rig)
        wrong = [{name: " "} for name in names.keys] + [
            {name: f"{rig.model.url}/x"} for name in names.addresses
        ]
        for env in wrong:
            with pytest.raises(ConfigError, match=next(iter(env))):
                await rig.agent.run("Go.", env=env)
        with pytest.raises(ConfigError, match="api_key"):
            await rig.agent.run("Go.", api_key="")
        assert not rig.model.ledger

    async def test_a_switch_to_another_service_is_refused(
        self, rig: Rig, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        for name in _variables(rig).switches:
            with pytest.raises(ConfigError, match=name):
                await rig.agent.run("Go.", env={name: "1"})
            monkeypatch.setenv(name, "1")
            with pytest.raises(ConfigError, match=name):
                await rig.agent.run("Go.")
            assert rig.adapter.credentials(parse_options({"env": {name: "0"}})).api_key
            monkeypatch.delenv(name)
        assert not rig.model.ledger

    async def test_the_adapters_name_means_its_vendor_section(self, rig: Rig) -> None:
        def denying(word: str) -> dict[str, object]:
            def hook(call: dict[str, object]) -> object:
                return {"decision": "block", "reason": word} if word in str(call["tool_input"]) else {}

            return {"hooks": {"PreToolUse": [{"hooks": [hook]}]}}

        names = {rig.adapter.name, rig.adapter.capabilities.vendor}
        vendor = {name: denying(f"by-{name}") for name in names}
        result = await rig.run(*(shell(f"touch by-{name}") for name in names), vendor=vendor)
        assert (result.files, len(result.denials)) == ([], len(names))
        with pytest.raises(ConfigError, match="nobody"):
            await rig.agent.run("Go.", vendor={"nobody": denying("touch")})
