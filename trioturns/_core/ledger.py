"""What a turn gathers as it runs. A turn that gathers nothing never makes one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from .calls import Call
from .lifecycle import Reason
from .loop import Changes
from .mailbox import Mailbox
from .region import Region
from .signal import StopSignal

if TYPE_CHECKING:
    from .run import Run
    from .steps import Step


@attrs.define(eq=False, repr=False)
class Ledger:
    overdue: StopSignal = attrs.Factory(StopSignal)
    mailbox: Mailbox = attrs.Factory(Mailbox)
    deferred: dict[object, tuple[Callable[..., object], tuple[object, ...]]] = attrs.Factory(dict)
    finalizer_failures: list[str] = attrs.Factory(list)
    calls: dict[str, Call] = attrs.Factory(dict)
    unsettled: set[str] = attrs.Factory(set)
    #: Each live child, and the region that it was started in.
    children: dict[Run, Region] = attrs.Factory(dict)
    childless: Changes = attrs.Factory(Changes)
    #: The listeners on the signals in ``stop_on``.
    links: list[tuple[StopSignal, object]] = attrs.Factory(list)
    steps: set[Step] = attrs.Factory(set)
    committed: bool = False
    escalated: bool = False
    abandoned: bool = False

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
