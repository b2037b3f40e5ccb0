"""Finishing the turns of a node that has died: their ``on_end``, and their release."""

from __future__ import annotations

from typing import Any

import attrs
import trio

from .._core.ending import Ending
from .._core.instruments import TurnStart, observe
from .._core.lifecycle import EventKind
from .._core.run import NodeContext
from .._core.story import Story
from .._core.task import call_on_end
from .._store.protocol import Store
from .events import EventBus, TurnEvent
from .requests import Requests
from .roster import Roster


@attrs.frozen
class Recovery:
    """The store gives each such turn to one survivor."""

    _node: NodeContext
    _roster: Roster
    _store: Store
    _bus: EventBus
    _requests: Requests
    _tasks: trio.Nursery

    def take(self, ending: Ending[Any]) -> None:
        roster, turn_id = self._roster, ending.turn_id
        if not (roster.closed or turn_id in roster.orphans or turn_id in roster.live):
            roster.orphans.add(turn_id)
            self._tasks.start_soon(self._finish, ending)

    async def _release(self, ending: Ending[Any]) -> None:
        await self._store.release(Story(ending.turn_id).finish(ending))

    async def _finish(self, ending: Ending[Any]) -> None:
        node = self._node
        said = await self._requests.last_word_on(ending.turn_id)
        if said is not None and said.status is not None:
            # Its node has only lost the store, and has run on_end itself.
            await self._release(
                attrs.evolve(ending, status=said.status, reason=None, left=said.left)
            )
            return self._roster.forget(ending.turn_id)
        if node.instrument is not None:
            observe(node.instrument.turn, TurnStart(ending.turn_id, node.name, 0.0))(ending)
        if node.on_end is not None:
            await call_on_end(node, ending, None)
        await self._release(ending)
        self._roster.forget(ending.turn_id)
        self._roster.count(ending)
        event = TurnEvent(
            kind=EventKind.FINISHED,
            turn_id=ending.turn_id,
            node=node.name,
            keys=ending.keys,
            status=ending.status,
        )
        self._bus.publish(event)
