import asyncio

import pytest

from code_agent._workspace.folder_lock import FolderLock
from code_agent.errors import ConfigError


@pytest.fixture
def turn(tmp_path):
    turns = []

    def turn(*names):
        turns.append(FolderLock([tmp_path / name for name in names]))
        return turns[-1]

    yield turn
    for each in turns:
        each.release()


def test_only_overlapping_folders_wait(turn, tmp_path):
    (tmp_path / "link").symlink_to("a")
    assert turn("a").ready
    assert turn("ab").ready
    assert turn().ready
    assert not any(turn(*names).ready for names in (["a"], ["a/b"], ["link"], ["c", "a"], ["."]))


def test_first_come_first_served(turn):
    first, both, last = turn("a"), turn("a", "b"), turn("b")
    assert not last.ready
    first.release()
    first.release()
    assert (both.ready, last.ready) == (True, False)
    both.release()
    assert last.ready


async def test_a_waiter_that_gives_up_lets_no_one_jump_the_queue(turn):
    first, second, third = turn("a"), turn("a"), turn("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(second.wait(), 0.01)
    second.release()
    assert not third.ready
    first.release()
    await third.wait()
    assert not second.ready


async def test_turns_hold_across_threads_and_loops(turn):
    log = []

    async def work(place, number):
        await place.wait()
        log.append(number)
        await asyncio.sleep(0.005)
        log.append(number)
        place.release()

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, work(turn("a"), number)) for number in range(4)))
    assert log == [0, 0, 1, 1, 2, 2, 3, 3]


async def test_a_turn_from_inside_an_overlapping_one_raises(turn):
    outer = turn("a")
    with outer.inside():
        assert turn("b").ready
        with pytest.raises(ConfigError, match="folder of its own"):
            await asyncio.to_thread(turn, "a/sub")
        outer.release()
        assert turn("a").ready


def test_a_turn_behind_one_that_waits_for_its_host_raises(turn):
    outer = turn("a")
    turn("a", "b")
    with outer.inside(), pytest.raises(ConfigError):
        turn("b")


def test_two_tools_that_would_wait_for_each_other_raise(turn):
    left, right = turn("a"), turn("b")
    with left.inside():
        assert not turn("b").ready
    with right.inside(), pytest.raises(ConfigError):
        turn("a")
