"""The lock by which the engine and the vision encoder take turns on the CPU's cores."""

import itertools
import threading


class FairLock:
    """Threads get it in the order in which they ask, which `threading.Lock` doesn't promise."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tickets = itertools.count()
        self._serving = 0

    def __enter__(self) -> None:
        with self._changed:
            ticket = next(self._tickets)
            while ticket != self._serving:
                self._changed.wait()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._serving += 1
            self._changed.notify_all()

    def let_others_run(self) -> None:
        """Release the lock, and take it again after each thread that is waiting for it."""
        self.__exit__()
        self.__enter__()
