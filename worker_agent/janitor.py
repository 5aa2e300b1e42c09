"""A thread for freeing memory, which is too slow to do under a lock or in a request."""

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.05


class Janitor:
    def __init__(self) -> None:
        self._chores: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._quiet_chore: Callable[[], object] | None = None
        self._thread = threading.Thread(target=self._run, name="lorafleet-janitor", daemon=True)
        self._thread.start()

    def submit(self, chore: Callable[[], object]) -> None:
        self._chores.put(chore)

    def when_quiet(self, chore: Callable[[], object]) -> None:
        """Do a chore once no other has come for a moment. It replaces any that still waits."""
        self.submit(lambda: setattr(self, "_quiet_chore", chore))

    def wait(self) -> None:
        """Return when all that was submitted so far is done."""
        if self._chores.unfinished_tasks:
            done = threading.Event()
            self.submit(done.set)
            while not done.wait(1) and self._thread.is_alive():
                pass

    def close(self) -> None:
        self._chores.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        try:
            chore = self._chores.get(timeout=_QUIET_SECONDS if self._quiet_chore else None)
        except queue.Empty:
            self._chores.put(self._quiet_chore)
            self._quiet_chore = None
            return True
        if chore is None:
            return False
        try:
            chore()
        except Exception:
            log.exception("tidying the cache failed")
        del chore  # it may hold the last reference to a mapping
        self._chores.task_done()
        return True
