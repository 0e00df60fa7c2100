import gc
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from code_agent._system.loading import loading
from code_agent.testing import call, say


def test_the_collector_pauses_for_a_first_load_only_and_comes_back_after_an_error():
    name = object()
    with pytest.raises(ImportError), loading(name):
        with loading(object()):
            pass
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    with loading(name):
        assert not gc.isenabled()
    with loading(name):
        assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


def test_a_first_load_waits_for_another_and_a_later_one_does_not():
    order = []

    def enter(name):
        with loading(name):
            order.append(name)

    enter("old")
    new, old = (threading.Thread(target=enter, args=[name]) for name in ("new", "old"))
    with loading(object()):
        new.start()
        old.start()
        old.join()
        new.join(0.1)
        order.append("done")
    new.join()
    assert order == ["old", "old", "done", "new"]


def test_first_tasks_import_no_sdk_beside_another_thread(scripted_model, tmp_path):
    scripted_model.script(call("test.echo", text="hello"), say("Done."), repeat=True)
    (folder := tmp_path / "repo").mkdir()
    program = [sys.executable, Path(__file__).with_name("first_tasks.py")]
    done = subprocess.run(program, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == []


LAZY = """
import sys
from code_agent import Image
from code_agent._system import loading
from code_agent.tools.builtin.searching import _matcher

class Watcher:
    def find_spec(self, name, path=None, target=None):
        if name in ("wcmatch", "httpx2"):
            print(name, loading._lock._is_owned())

sys.meta_path.insert(0, Watcher())
_matcher("*.py")
Image.from_url("data:image/gif;base64,R0lGODlh").download()
"""


def test_globs_and_images_take_their_turn_to_import():
    done = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True)
    assert done.stdout == "wcmatch True\nhttpx2 True\n", done.stderr


def test_the_hosts_own_settings_are_kept():
    gc.freeze()
    try:
        with loading(object()):
            pass
        assert gc.get_freeze_count()
        gc.disable()
        with loading(object()):
            pass
        assert not gc.isenabled()
    finally:
        gc.unfreeze()
        gc.enable()
