"""Large imports that neither race with each other nor stall the event loop."""

import gc
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_lock = threading.RLock()
_loaded: set[Hashable] = set()
_paused = False


@contextmanager
def loading(what: Hashable) -> Iterator[None]:
    """Import `what` in this block, in a worker thread. Until that has succeeded once, threads take turns.

    Python locks each module apart. Two threads that enter one package by different modules, as two SDKs do
    with `mcp`, therefore get a `_DeadlockError` or a half-made module.
    """
    if what in _loaded:
        yield
        return
    with _lock, _collector_paused():
        yield
        _loaded.add(what)


def load(module: str) -> ModuleType:
    """Import one module, as `loading` does."""
    with loading(module):
        return import_module(module)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """An SDK makes so many objects that it sets off full collections, each of which stops every thread for
    50 ms or more, and frees nothing."""
    global _paused
    if not gc.isenabled():
        yield
        return
    _paused = True
    gc.disable()
    try:
        yield
    finally:
        # This moves the new objects to the oldest generation without a look at them.
        # A host that has frozen objects of its own keeps them frozen.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        _paused = False


def _after_fork() -> None:
    """The thread that was loading does not run in the child."""
    global _lock, _paused
    _lock = threading.RLock()
    if _paused:
        _paused = False
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)
