"""Each vendor compacts for another reason, so this hook is not in the conformance suite."""

import pytest

from code_agent import create_agent
from code_agent.testing import fail, say, shell

OVERFLOW = [*[[say("word " * 500), shell("true")]] * 3, fail(400, code="context_overflow")]
SMALL_WINDOW = {"model": "gpt-5.5", "vendor": {"openai": {"config": {"model_auto_compact_token_limit": 500}}}}


@pytest.mark.parametrize(
    ("adapter", "steps", "options"),
    [("claude", OVERFLOW, {}), ("codex", [shell("true")], SMALL_WINDOW), ("native", OVERFLOW, {})],
)
async def test_a_hook_hears_of_compaction(adapter, steps, options, scripted_model, tmp_path):
    heard = []
    scripted_model.script(*steps, say("<summary>So far.</summary>"), say("Done."))
    async with create_agent(adapter, repo_path=tmp_path, **options) as agent:
        result = await agent.prompt("Go.", hooks={"PreCompact": [{"hooks": [heard.append]}]})
    assert (result.text, [each["hook_event_name"] for each in heard]) == ("Done.", ["PreCompact"])
