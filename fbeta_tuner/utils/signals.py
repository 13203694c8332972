"""Ctrl-C and SIGTERM: the first requests a stop, and the second raises `KeyboardInterrupt`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. Outside the main thread, it is never set."""
    stop = threading.Event()

    def handle_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        s: signal.signal(s, handle_signal) for s in (signal.SIGINT, signal.SIGTERM) if in_main
    }
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
