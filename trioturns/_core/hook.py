"""The region of ``on_end``: outside the turn, but at its owner's expense."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import attrs
import trio

from .calls import Call
from .ending import Ending
from .lifecycle import Reason
from .loop import Loop
from .refusals import OverBudget
from .region import NEVER, OUTSIDE, Root
from .run import Host, Run
from .signal import Stopped, StopSignal
from .steps import Step


class Hook(Root):
    def __init__(self, host: Host, ending: Ending[Any], run: Run | None) -> None:
        self.parent, self.signal = OUTSIDE, NEVER
        self.task, self.depth, self.thread = trio.lowlevel.current_task(), 0, get_ident()
        self._host = host
        self._turn_id, self._owner = ending.turn_id, ending.owner
        self._run = run
        self._overdue = StopSignal()
        self._limits: dict[Step, object] = {}

    @property
    def overdue(self) -> StopSignal:
        return self._overdue

    @property
    def refusing(self) -> bool:
        return self._overdue.stopped

    def time_up(self) -> None:
        self._overdue._fire(Reason.DEADLINE)

    def check(self) -> None:
        if self._overdue.stopped:
            raise Stopped(Reason.DEADLINE)

    def hold(self, step: Step) -> None:
        """No stop will start a shared write's limit, so it has the hook's."""
        if not (step.cleanup or step.nested):
            self._limits[step] = self._overdue._listen(step._expire)

    def release(self, step: Step) -> None:
        self._overdue._forget(self._limits.pop(step, None))

    @property
    def loop(self) -> Loop:
        return self._host.loop

    @property
    def delays(self) -> Run | None:
        return self._run

    @property
    def budgeted(self) -> bool:
        return self._host.limits_output

    async def open_call(self, call: Call, flexible: bool, provider: str | None) -> Call:
        call = attrs.evolve(call, turn_id=self._turn_id)
        if (row := await self._host.open_call(self._owner, call, flexible, provider)) is None:
            raise OverBudget("limit on cost or tokens")
        return row

    def settle_call(self, call: Call, sent: bool, error: str | None) -> Call:
        return self._host.settle_call(self._owner, call, sent, error)
