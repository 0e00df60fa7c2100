"""What an adapter either honours or refuses. Each case records which, for the capability table."""

import pytest

from code_agent import UnsupportedError
from code_agent.backends.tables import StateBackend
from code_agent.testing import say, write
from code_agent.testing.conformance.rigging import Record, Rig, tree


@pytest.mark.asyncio
class TestDifferences:
    async def test_a_backend_is_used_or_refused(self, rig: Rig, record_property: Record) -> None:
        backend, start = StateBackend(), tree(rig.repo)
        if takes := rig.adapter.capabilities.backends:
            result = await rig.finish(await rig.start(write("app.py", "z\n"), say("Done."), backend=backend))
            assert (backend.files, [file.change for file in result.files]) == ({"app.py": b"z\n"}, ["added"])
        else:
            with pytest.raises(UnsupportedError, match="backend"):
                await rig.agent.run("Do the work.", backend=backend)
            assert not rig.model.ledger
        assert tree(rig.repo) == start
        record_property("capability", ["Backends and environments", "yes" if takes else "refused"])

    @pytest.mark.parametrize(("option", "value"), [("temperature", 0.25), ("max_output_tokens", 4321)])
    async def test_a_model_setting_is_sent_or_refused(
        self, rig: Rig, record_property: Record, option: str, value: float
    ) -> None:
        if refuses := option in rig.adapter.capabilities.refuses:
            with pytest.raises(UnsupportedError, match=option):
                await rig.agent.start("Do the work.", {option: value})
        else:
            await rig.run(**{option: value})
            assert value in rig.model.ledger[0].body.values()
        record_property("capability", [f"`{option}`", "refused" if refuses else "yes"])
