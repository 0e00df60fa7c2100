import pytest


@pytest.fixture(autouse=True)
def _not_the_real_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
