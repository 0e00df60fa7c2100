"""Limits and faults: the same code on every adapter, and no work lost."""

import socket
import time
from typing import Any

import pytest

from code_agent import UnsupportedError
from code_agent.faults import MAX_RETRIES
from code_agent.testing import call, drop, fail, say, shell, stall, write
from code_agent.testing.conformance.rigging import Record, Rig


@pytest.mark.asyncio
class TestLimits:
    """Limits on turns, tokens, cost and time."""

    @pytest.mark.parametrize(
        ("limit", "requests"),
        [({"max_turns": 2}, 2), ({"max_total_tokens": 1}, 1), ({"max_cost_usd": 1e-9}, 1)],
        ids=str,
    )
    async def test_a_limit_stops_the_task_with_its_work(
        self, rig: Rig, limit: dict[str, Any], requests: int
    ) -> None:
        result = await rig.finish(await rig.start(*(write(f"{n}.txt", "1\n") for n in range(6)), **limit))
        assert result.error and (result.error.code, next(iter(limit)) in result.error.message) == (
            "limit",
            True,
        )
        assert [file.path for file in result.files] == [f"{n}.txt" for n in range(requests)]
        assert result.usage.requests == requests
        assert len(rig.model.ledger) <= requests + 1  # one may be in flight

    async def test_a_task_that_ends_on_its_last_allowed_request_completes(self, rig: Rig) -> None:
        await rig.run(shell("true"), max_turns=2)

    async def test_sub_agents_spend_from_the_same_budget(self, rig: Rig) -> None:
        rig.model.script(*(shell(f"echo {n}") for n in range(9)), when="Child job")
        result = await rig.finish(await rig.start(call("Agent", prompt="Child job."), max_turns=3))
        assert result.error and (result.error.code, result.usage.requests) == ("limit", 3)

    async def test_a_cost_limit_on_an_unpriced_model_raises(self, rig: Rig) -> None:
        with pytest.raises(UnsupportedError, match=r"in-house-7b.*max_total_tokens"):
            await rig.agent.run("Work.", model="in-house-7b", max_cost_usd=1)

    @pytest.mark.parametrize("option", ["timeout", "stall_timeout"])
    async def test_no_task_hangs(self, rig: Rig, option: str) -> None:
        await rig.agent.warm()
        task = await rig.start(write("kept", "1\n"), [say("And then"), stall()], **{option: 3})
        result = await rig.finish(task)
        assert result.error and (result.error.code, f" {option} " in result.error.message) == (
            "timeout",
            True,
        )
        assert [file.path for file in result.files] == ["kept"]

    async def test_a_long_command_is_no_stall(self, rig: Rig) -> None:
        await rig.agent.warm()
        await rig.run(shell("sleep 3"), stall_timeout=2.5)


@pytest.mark.asyncio
class TestFaults:
    """Error codes and retries."""

    @pytest.mark.parametrize(
        ("status", "kind", "code"),
        [
            (400, None, "bad_request"),
            (401, None, "auth"),
            (404, None, "bad_request"),
            (429, "quota", "quota"),
            (400, "context_overflow", "context_overflow"),
        ],
    )
    async def test_a_lasting_fault_fails_quickly(
        self, rig: Rig, status: int, kind: str | None, code: str
    ) -> None:
        await rig.agent.warm()
        rig.model.script(fail(status, None if kind else "The server's own words.", kind), repeat=True)
        started = time.monotonic()
        result = await rig.finish(await rig.agent.run("Work."))
        assert time.monotonic() - started < 3
        assert result.error and (result.status, result.error.code, rig.of("token")) == ("failed", code, [])
        assert kind or "The server's own words" in result.error.message
        assert [(each.code, each.retryable) for each in rig.of("error")] == [(code, False)]

    @pytest.mark.parametrize(
        ("status", "code"), [(429, "rate_limit"), (500, "unavailable"), (529, "unavailable")]
    )
    async def test_retries_are_bounded_and_keep_the_work(
        self, rig: Rig, record_property: Record, status: int, code: str
    ) -> None:
        faults = [fail(status, "The server's own words.", retry_after=0)] * 9
        result = await rig.finish(await rig.start(write("kept", "1\n"), *faults))
        assert result.error and (result.error.code, rig.of("token")) == (code, [])
        discarded = status in rig.adapter.capabilities.hides_messages
        assert discarded or "The server's own words" in result.error.message
        if status != 529:
            shown = "the code only" if discarded else "yes"
            record_property("capability", [f"The model server's own message for HTTP {status}", shown])
        assert len(rig.model.ledger) == 2 + MAX_RETRIES
        assert "retrying" in [each.phase for each in rig.of("status")]
        assert [file.path for file in result.files] == ["kept"]
        rig.check_usage(result)

    async def test_retry_after_is_waited_for(self, rig: Rig) -> None:
        await rig.run(fail(429, retry_after=1))
        (retrying,) = (each for each in rig.of("status") if each.phase == "retrying")
        assert rig.of("token")[0].time - retrying.time > 0.9

    async def test_a_wait_of_an_hour_is_not(self, rig: Rig) -> None:
        result = await rig.finish(await rig.start(fail(429, retry_after=3600)))
        assert result.error and (result.error.code, len(rig.model.ledger)) == ("rate_limit", 1)

    async def test_a_dropped_stream_is_retried_and_its_text_abandoned(self, rig: Rig) -> None:
        steps: list[Any] = [[say("Half a sen"), stall(0.1), drop()], say("A whole sentence.")]
        result = await rig.finish(await rig.start(*steps))
        assert (result.status, result.text) == ("completed", "A whole sentence.")
        abandoned = {each.message_id for each in rig.of("status") if each.phase == "retrying"}
        assert (
            "".join(each.content for each in rig.of("token") if each.message_id not in abandoned)
            == result.text
        )
        assert "Half a sen" not in [
            each.text for each in await rig.agent.sessions.messages(result.session_id)
        ]

    async def test_a_refused_connection_is_unavailable(self, rig: Rig) -> None:
        with socket.socket() as unlistening:
            unlistening.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
            result = await rig.finish(
                await rig.agent.run("Work.", base_url=url, api_key="sk-made-up-for-this")
            )
        assert result.error and (result.error.code, result.error.retryable) == ("unavailable", True)
