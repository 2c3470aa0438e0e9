"""Keeping the garbage collector's pauses short, in a server that has its process to itself."""

import gc
import threading

_DRAINING_SECONDS = 120  # by then, no request holds a guard that was replaced


def spare_what_lasts() -> None:
    """A full collection would visit the 300,000 objects of the libraries, every few thousand requests."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def release_old_guard() -> None:
    """Call this after a reload. The guard's workers end with it."""
    gc.unfreeze()

    timer = threading.Timer(_DRAINING_SECONDS, spare_what_lasts)
    timer.daemon = True
    timer.start()
