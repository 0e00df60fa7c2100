import threading

import pytest

from code_agent.testing import server


@pytest.fixture
def release(monkeypatch):
    """Makes `stall()` hold a reply until the test calls this."""
    released = threading.Event()
    monkeypatch.setattr(server._Handler, "_wait", lambda self, seconds: released.wait(60))
    yield released.set
    released.set()
