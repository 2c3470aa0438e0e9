import gc
import weakref

from depthguard.serving import collection


class Guard:
    def __init__(self):
        self.itself = self


def test_a_guard_that_was_spared_is_freed_after_a_reload(monkeypatch):
    monkeypatch.setattr(collection.threading.Timer, "start", lambda timer: None)
    guard = Guard()
    watched = weakref.ref(guard)

    collection.spare_what_lasts()
    del guard
    gc.collect()
    was_spared = watched() is not None

    collection.release_old_guard()
    gc.collect()
    assert was_spared and watched() is None
