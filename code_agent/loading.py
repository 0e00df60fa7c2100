"""Large imports that do not stall the event loop."""

import gc
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_loaded: set[Hashable] = set()
_pausing = 0


@contextmanager
def loading(what: Hashable) -> Iterator[None]:
    """Pause the garbage collector while a worker thread imports `what` for the first time.

    An SDK makes so many objects that it sets off full collections, each of which stops every thread for
    50 ms or more, and frees nothing.
    """
    global _pausing
    with _lock:
        if pause := what not in _loaded and (_pausing > 0 or gc.isenabled()):
            _loaded.add(what)
            _pausing += 1
            gc.disable()
    try:
        yield
    finally:
        if pause:
            with _lock:
                _pausing -= 1
                if not _pausing:
                    # This moves the new objects to the oldest generation without a look at them.
                    # A host that has frozen objects of its own keeps them frozen.
                    if not gc.get_freeze_count():
                        gc.freeze()
                        gc.unfreeze()
                    gc.enable()
