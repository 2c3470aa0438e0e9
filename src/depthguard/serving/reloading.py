"""Loading the guard again on SIGHUP, beside the one that is serving, and freeing the old one."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

_DRAINING_SECONDS = 120  # by then, no request holds a guard that was replaced


@contextmanager
def hangups() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yields a function that takes what to do on SIGHUP. A signal that comes before that waits for it."""
    signals: SimpleQueue[bool] = SimpleQueue()  # the one queue that a signal handler may use
    followers: list[threading.Thread] = []

    def follow(action: Callable[[], None]) -> None:
        while signals.get():
            action()

    def start(action: Callable[[], None]) -> None:
        followers.append(threading.Thread(target=follow, args=(action,), name="depthguard-reload"))
        followers[-1].start()

    def note(*_: object) -> None:
        if signals.empty():  # one reload that is still to come serves any number of signals
            signals.put(True)

    if not hasattr(signal, "SIGHUP"):
        yield lambda action: None
        return

    previous = signal.signal(signal.SIGHUP, note)
    try:
        yield start
    finally:
        signals.put(False)
        for follower in followers:  # Python aborts if it exits while a thread is inside torch
            follower.join()
        signal.signal(signal.SIGHUP, previous)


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
