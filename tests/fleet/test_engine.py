"""A task on a fleet, as its caller sees it."""

import pytest

from code_agent.testing import say, write


@pytest.mark.parametrize("adapter", ["native", "claude", "codex"])
async def test_a_task_gives_the_same_events_and_result(fleet, adapter):
    folder, url = fleet.repo()
    fleet.model.script(write("new.py", "y = 2\n"), say("All done."), when=(prompt := f"Edit on {adapter}"))
    async with fleet.agent(adapter) as agent:
        result = await agent.prompt(prompt, repo_url=url)
    assert (result.error, result.text) == (None, "All done.")
    await result.apply(folder)
    assert (folder / "new.py").read_text() == "y = 2\n"
