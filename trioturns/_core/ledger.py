"""What a turn gathers as it runs. A turn that gathers nothing never makes one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .calls import Call
from .lifecycle import Reason
from .loop import Changes
from .mailbox import Mailbox
from .region import Region
from .signal import StopSignal

if TYPE_CHECKING:
    from .run import Run
    from .steps import Step


class Ledger:
    def __init__(self) -> None:
        self.overdue = StopSignal()
        self.mailbox = Mailbox()
        self.deferred: dict[object, tuple[Callable[..., object], tuple[object, ...]]] = {}
        self.finalizer_failures: list[str] = []
        self.calls: dict[str, Call] = {}
        self.unsettled: set[str] = set()
        #: Each live child, and the region that it was started in.
        self.children: dict[Run, Region] = {}
        self.childless = Changes()
        #: The listeners on the signals in ``stop_on``.
        self.links: list[tuple[StopSignal, object]] = []
        self.steps: set[Step] = set()
        self.committed = self.escalated = self.abandoned = False

    def stop_children(self, reason: Reason | None, *, force: bool = False) -> None:
        """Pass a stop on. A child of a protected step is part of that step."""
        for child, region in list(self.children.items()):
            while region.closed:
                region = region.parent
            if region.protected:
                if region.overdue.stopped:
                    child.stop(reason or Reason.DEADLINE, force=True)
            elif reason is not None:
                child.stop(reason, force=force or self.overdue.stopped)

    async def wait_for_children(self) -> None:
        while self.children:
            await self.childless.next().wait()
