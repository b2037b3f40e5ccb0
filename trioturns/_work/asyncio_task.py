"""An asyncio task whose protected steps shield it, as cancel scopes do on trio."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any, Final

import anyio
import attrs

from .._core.region import Region, Root
from .._core.steps import Step
from .asyncio_scopes import home_of, is_anyio_scope, source_of_cancel

#: The pause between the cancels of an overdue step. With none, a task that has to wait
#: all the same, as for the children of its `asyncio.TaskGroup`, would spin.
CUT_INTERVAL: Final = 0.1

_PASSED_ON = contextvars.ContextVar("trioturns cancel passed on", default=False)


@attrs.define(eq=False)
class Shield:
    """One protected step of one task."""

    step: Step
    #: Tells whether the shield is up. anyio's outer scopes heed it, and send no cancel.
    scope: anyio.CancelScope
    cuts: int = 0
    cancelled_caught: bool = False


class Task(asyncio.Task[Any]):
    """Each cancel has a depth: how many of the task's open steps its source is inside.

    It is held back while a deeper step has its shield up.
    """

    def __init__(self, coro: Any, **options: Any) -> None:
        self._shields: list[Shield] = []
        #: For each depth, the messages of the cancels that have yet to be sent.
        self._held: list[list[object]] = [[]]
        super().__init__(coro, **options)

    def cancel(self, msg: object = None) -> bool:
        if not self._shields:
            return self._send(msg)
        caller = sys._getframe(1)
        if is_anyio_scope(caller):  # It has passed no shield on its way here.
            return self._send(msg)
        return self.cancel_from(self._depth_of(source_of_cancel(caller, self.get_loop())), msg)

    def cancel_from(self, depth: int, msg: object = None) -> bool:
        if depth < self._shielded_depth():
            self._held[depth].append(msg)
            # This task may end before it lands. Told "no", a task that awaits it keeps its own.
            return not _PASSED_ON.get()
        return self._send(msg)

    def cancel_again(self, caught: asyncio.CancelledError) -> None:
        """Have a cancel that was caught land at the next await that it can reach."""
        super().uncancel()
        self._held[-1].append(next(iter(caught.args), None))
        self.get_loop().call_soon(self._send_due)

    def cancelling(self) -> int:
        home_of(sys._getframe(1))  # A timeout asks this as it is opened.
        return super().cancelling() + sum(map(len, self._due()))

    def uncancel(self) -> int:
        if due := self._due():
            due[-1].pop()  # As when a timeout's block ends before its cancel has landed.
        else:
            super().uncancel()
        return super().cancelling() + sum(map(len, self._due()))

    @contextlib.contextmanager
    def shielded(self, shield: Shield) -> Iterator[None]:
        self._shields.append(shield)
        self._held.append([])
        try:
            with shield.scope:
                yield
        except asyncio.CancelledError:
            if not shield.cuts:
                raise
            shield.cancelled_caught = True
        finally:
            for _ in range(shield.cuts):
                self.uncancel()
            self._shields.remove(shield)
            inner = self._held.pop()
            self._held[-1] += inner
            if any(self._held):
                self.get_loop().call_soon(self._send_due)

    def cut(self, shield: Shield) -> None:
        """Keep cancelling an overdue step until it ends, but no step that is nested in it."""
        if shield in self._shields and self.cancel_from(self._shields.index(shield) + 1):
            shield.cuts += 1
            self.get_loop().call_later(CUT_INTERVAL, self.cut, shield)

    def _shielded_depth(self) -> int:
        up = (depth for depth, each in enumerate(self._shields, 1) if each.scope.shield)
        return max(up, default=0)

    def _depth_of(self, region: Region) -> int:
        steps: list[Region] = [shield.step for shield in self._shields]
        while not isinstance(region, Root):
            if region in steps:
                return steps.index(region) + 1
            region = region.parent
        return 0

    def _due(self) -> list[list[object]]:
        """The held cancels that no shield keeps out any more. Code sees no others."""
        return [messages for messages in self._held[self._shielded_depth() :] if messages]

    def _send_due(self) -> None:
        for messages in self._due():
            while messages:
                self._send(messages.pop())

    def _send(self, msg: object) -> bool:
        # asyncio passes it on to a task that this one awaits, for whose steps it is outer.
        context = contextvars.Context()
        context.run(_PASSED_ON.set, True)
        return context.run(super().cancel, msg)
