"""Backends, which an adapter either honours or refuses."""

import pytest

from code_agent import UnsupportedError
from code_agent.backends.tables import StateBackend
from code_agent.testing import say, write
from code_agent.testing.conformance.rigging import Rig, tree


@pytest.mark.asyncio
class TestBackends:
    async def test_a_backend_is_used_or_refused(self, rig: Rig) -> None:
        backend, start = StateBackend(), tree(rig.repo)
        if rig.adapter.capabilities.backends:
            result = await rig.finish(await rig.start(write("app.py", "z\n"), say("Done."), backend=backend))
            assert (backend.files, [file.change for file in result.files]) == ({"app.py": b"z\n"}, ["added"])
        else:
            with pytest.raises(UnsupportedError, match="backend"):
                await rig.agent.run("Do the work.", backend=backend)
            assert not rig.model.ledger
        assert tree(rig.repo) == start
