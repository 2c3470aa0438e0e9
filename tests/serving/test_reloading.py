import gc
import weakref

from depthguard.serving import reloading


class Guard:
    def __init__(self):
        self.itself = self


def test_a_guard_that_was_spared_is_freed_after_a_reload(monkeypatch):
    monkeypatch.setattr(reloading.threading.Timer, "start", lambda timer: None)
    guard = Guard()
    watched = weakref.ref(guard)

    reloading.spare_what_lasts()
    del guard
    gc.collect()
    was_spared = watched() is not None

    reloading.release_old_guard()
    gc.collect()
    assert was_spared and watched() is None
