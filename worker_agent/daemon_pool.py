"""A thread pool that does not meddle with the interpreter's exit.

The standard one takes no more work once the main thread has returned, although a server's other
threads still run, and it keeps the process alive for as long as any task does.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class DaemonPool(Executor):
    def __init__(self, name: str, threads: int = 0) -> None:
        self._name = name
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        for _ in range(threads):
            self._add_thread()

    def post(self, task: Callable[[], object]) -> None:
        """Queue a task for the present threads. It takes no lock, so a finalizer may call it."""
        self._tasks.put(task)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        """Run a task now, on a new thread if none is idle."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            self._idle.release()

        if not self._idle.acquire(blocking=False):
            self._add_thread()
        self.post(run)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception:
                log.exception("a task of %s failed", self._name)
            del task  # or it would keep what it refers to alive until the next one
