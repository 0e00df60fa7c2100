import gc

import pytest

from code_agent.loading import loading


def test_the_collector_pauses_for_a_first_load_only_and_comes_back_after_an_error():
    name = object()
    with pytest.raises(ImportError), loading(name):
        with loading(object()):
            pass
        assert not gc.isenabled()
        raise ImportError
    with loading(name):
        assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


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
