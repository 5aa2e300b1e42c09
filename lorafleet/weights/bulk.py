"""Makes and frees the objects of an adapter with very many tensors without stalling other threads.

Each tensor takes a few Python objects. Tens of thousands of new ones set off a full garbage
collection, which stops every thread for some tenths of a second in a process that has torch. And a
loop over them holds the interpreter lock, which a hit has to take several times.
"""

import ctypes
import gc
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from typing import TypeVar

from lorafleet.threads import TaskQueue

#: An ordinary adapter has fewer tensors than this, and needs no pauses.
_MANY = 2048
#: This many objects take about a millisecond.
_BATCH = 256
#: After a sleep of 0, this thread would often have the lock back before another had woken.
_PAUSE_SECONDS = 50e-6

#: Values refer to these, but do not own them.
_SHARED = (type, Enum)

_Spec = TypeVar("_Spec")
_Made = TypeVar("_Made")

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def paced(items: Collection[_Spec]) -> Iterable[_Spec]:
    """The items, with pauses in which other threads can run if there are many."""
    return items if len(items) < _MANY else _with_pauses(items)


def make_each(make: Callable[[_Spec], _Made], specs: Collection[_Spec]) -> Iterable[_Made]:
    """Like `map`, for objects that are in no reference cycle, so that counting alone frees them."""
    return map(make, specs) if len(specs) < _MANY else make_values(make, specs)


def make_values(make: Callable[[_Spec], _Made], specs: Collection[_Spec]) -> Iterable[_Made]:
    """`make_each` for immutable values, which nobody can put into a cycle later.

    The collector is spared even a few of these, since those of some dozens of adapters add up.
    """
    return map(_untracked, map(make, paced(specs)))


def untracked(values: list[_Made]) -> list[_Made]:
    """Hide immutable values, with all that they hold, from the garbage collector.

    They must be in no reference cycle. Otherwise each full collection walks them all again.
    """
    level: list[object] = list(values)
    while level := [x for x in filter(gc.is_tracked, level) if not isinstance(x, _SHARED)]:
        for each in level:
            _untrack(each)
        level = gc.get_referents(*level)
    return values


def free_slowly_after(owner: object, *groups: Collection[object]) -> None:
    """Keep large groups of objects until their owner is gone, and then free them bit by bit.

    Whatever held them last would free them all in one step, on a thread that may serve requests.
    """
    if kept := [each for group in groups if len(group) >= _MANY for each in paced(group)]:
        weakref.finalize(owner, _tasks().post, partial(_empty, kept)).atexit = False


def wait_until_freed() -> None:
    """Return once the objects of every owner that is gone by now have been freed."""
    if _tasks.cache_info().currsize:
        _tasks().wait()


@cache
def _tasks() -> TaskQueue:
    return TaskQueue("lorafleet-free")


# A child has none of its parent's threads, so that queue would never free anything there.
os.register_at_fork(after_in_child=_tasks.cache_clear)


def _empty(kept: list[object]) -> None:
    for _ in _with_pauses(range(len(kept))):
        kept.pop()


def _untracked(made: _Made) -> _Made:
    if gc.is_tracked(made):
        _untrack(made)
    return made


def _with_pauses(items: Iterable[_Spec]) -> Iterator[_Spec]:
    for number, item in enumerate(items, 1):
        yield item
        if number % _BATCH == 0:
            time.sleep(_PAUSE_SECONDS)
