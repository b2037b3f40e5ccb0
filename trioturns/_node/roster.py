"""The turns of one node: those that are live, those that ended lately, their counts and shells."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core.ending import Ending, Receipt, ReceiptState
from .._core.lifecycle import Phase, Reason, Status
from .._core.loop import Loop
from .._core.run import Run
from .._core.waiting import Changes
from .._store.protocol import Requester, TurnInfo, may_act
from .._work.shells import Shells
from .recent import RecentTurns


class Roster:
    """The node's table of turns. One is live from before its registration to its release."""

    def __init__(self, name: str, loop: Loop) -> None:
        self.name = name
        self.live: dict[str, Run] = {}
        self.recent = RecentTurns(loop)
        self.shells = Shells(loop)
        #: The turns of dead nodes that this one is finishing.
        self.orphans: set[str] = set()
        #: How many live turns have their keys and their slot.
        self.admitted = 0
        #: The live turns that are abandoned now, and those that ever were.
        self.held: set[Run] = set()
        self.ever_held: set[Run] = set()
        #: The turns that wait for a person.
        self.waiting: set[Run] = set()
        self.endings = dict.fromkeys(Status, 0)
        self.escalated = self.abandoned = 0
        #: The node takes no new top-level turns, and then it has no turn left.
        self.closing = self.closed = False
        #: The node is on its way out, and keeps a resumable turn only while that is at work.
        self.draining = False
        self._loop = loop
        self._emptied = Changes()

    def find(self, turn_id: str, by: Requester) -> Run | None:
        run = self.live.get(turn_id)
        return run if run is not None and may_act(by, run.owner) else None

    def late_receipt(self, turn_id: str, by: Requester) -> Receipt:
        """Report on a turn that is not live here."""
        if (ended := self.recent.find(turn_id, by)) is None:
            return Receipt(turn_id, ReceiptState.UNKNOWN)
        return Receipt(turn_id, ReceiptState.ENDED, ended.status, ended.left)

    def describe(self, ids: Iterable[str], owner: str | None) -> list[TurnInfo]:
        now = self._loop.now()  # Read once, or the order of their ages would be by chance.
        return [
            TurnInfo(
                id=run.id,
                node=self.name,
                state=run.state,
                age=now - run.registered_at + (run.attempt.earlier_age if run.attempt else 0),
                keys=run.options.keys,
                owner=run.owner,
                lane=run.options.lane,
                tags=run.options.tags,
                name=run.story.name,
                parent=run.story.parent,
            )
            for run in filter(None, map(self.live.get, ids))
            if run.life.phase is not Phase.REGISTERING and owner in (None, run.owner)
        ]

    def top_level(self) -> list[Run]:
        """List the turns that have no parent on this node. The others hear of a stop from that."""
        live = self.live
        return [
            run for run in live.values() if not (run.parent_turn and run.parent_turn.id in live)
        ]

    def stop_all(self, reason: Reason, *, force: bool = False) -> None:
        for run in self.top_level():
            run.stop(reason, force=force)

    def begin_drain(self) -> None:
        self.draining = True
        for run in reversed(list(self.live.values())):  # So that none moves up in a queue.
            self.hand_over_if_idle(run)

    def hand_over_if_idle(self, run: Run) -> None:
        life = run.life
        if life.outlasts and not life.committed and (life.phase is Phase.QUEUED or life.waiting):
            run.stop(Reason.SHUTDOWN)

    def note_state(self, run: Run) -> None:
        (self.waiting.add if run.life.waiting else self.waiting.discard)(run)
        if run.life.abandoned:
            self.held.add(run)
            self.ever_held.add(run)
        else:
            self.held.discard(run)

    def count(self, ending: Ending[Any]) -> None:
        self.endings[ending.status] += 1
        self.escalated += ending.escalated
        self.abandoned += ending.abandoned

    def forget(self, turn_id: str) -> None:
        self.orphans.discard(turn_id)
        if (run := self.live.pop(turn_id, None)) is not None:
            self.admitted -= run.life.admitted
            self.ever_held.discard(run)
        if not self.live:
            self._emptied.notify()

    async def wait_until_empty(self) -> None:
        await self._emptied.until(lambda: not self.live and not self.orphans)
