"""Which turns a node can resume, and running the next attempt of one that it has claimed."""

from __future__ import annotations

import contextvars
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeAlias

import trio

from .._core.attempts import Attempt, stored_form
from .._core.options import check_async, identifier
from .._core.region import OUTSIDE, REGION
from .._core.run import NodeContext, Run
from .._core.story import Story, name_of
from .._core.turn_options import IfBusy, Options
from .._store.news import TurnClaimed
from .._store.protocol import SharedStore
from .roster import Roster
from .supervisor import TurnSupervisor, Work

Function: TypeAlias = Callable[..., Awaitable[Any]]

#: Turns with no lane are claimed as they come.
_UNLIMITED: Final = 1 << 30


def resumable_functions(given: Mapping[str, Function] | None, store: object) -> dict[str, Function]:
    if not isinstance(given, Mapping | None):
        raise TypeError("resumable must map names to functions, as in resumable={'chat': chat}")
    for name, fn in (given or {}).items():
        identifier("the name of a resumable function", name)
        check_async(fn)
    if given and store is None:
        raise ValueError("resumable turns are kept in a store that outlives the node: pass store=")
    return dict(given or {})


class Resuming:
    """The store claims turns as far as `room` allows, and `resume` then runs each."""

    def __init__(
        self,
        functions: Mapping[str, Function],
        node: NodeContext,
        roster: Roster,
        supervisor: TurnSupervisor,
        store: SharedStore | None,
        tasks: trio.Nursery,
    ) -> None:
        self._functions = functions
        self._node = node
        self._roster = roster
        self._supervisor = supervisor
        self._store = store
        self._tasks = tasks
        #: A resumed turn has no caller, so it runs in the context in which the node was opened.
        self._context = contextvars.copy_context()
        self._context.run(REGION.set, OUTSIDE)
        self._last_resumed: dict[str, str] = {}
        self._awaiting_room: set[str] = set()

    def first_attempt(self, work: Work, options: Options, go: bool) -> tuple[Attempt, Work]:
        """Check a turn with ``resume=``. Its arguments go through JSON even now, as they will."""
        if self._store is None:
            raise ValueError("resume= needs a store that outlives the node: open_node(store=...)")
        if (name := next((n for n, fn in self._functions.items() if fn == work.fn), None)) is None:
            raise ValueError(
                "resume= needs a function that other nodes can find by name: pass "
                f"open_node(resumable={{{name_of(work.fn)!r}: ...}}), and start that very function"
            )
        arguments = stored_form("the arguments of a resumable turn", work.args)
        attempt = Attempt(
            store=self._store.resumables,
            name=name,
            arguments=arguments,
            prepared=not go,
        )
        return attempt, Work(work.fn, tuple(json.loads(arguments)), work.context)

    def room(self) -> dict[str | None, int]:
        if self._roster.draining or self._roster.closing or not self._functions:
            return {}
        return {None: _UNLIMITED} | {lane: self._room_in(lane) for lane in self._supervisor.gates}

    def _room_in(self, lane: str) -> int:
        """Its free slots. But while others queue, one at a time must too, or it would starve."""
        gate = self._supervisor.gates[lane]
        if gate.has_room:
            return gate.limit - gate.statistics().in_use
        last = self._roster.live.get(self._last_resumed.get(lane, ""))
        return int(gate.welcomes(None) and not (last is not None and gate.queues(last)))

    def look_when_there_is_room(self, lanes: frozenset[str]) -> None:
        for lane in sorted(lanes - self._awaiting_room):
            self._awaiting_room.add(lane)
            self._tasks.start_soon(self._await_room, lane)

    async def _await_room(self, lane: str) -> None:
        assert self._store is not None
        await self._supervisor.gates[lane].changes.until(lambda: self.room().get(lane))
        self._awaiting_room.remove(lane)
        self._store.resumables.look()

    def resume(self, claimed: TurnClaimed) -> None:
        """It was admitted once, so no limit on queues and no budget refuses it now."""
        assert self._store is not None
        supervisor, fn = self._supervisor, self._functions[claimed.name]
        options = Options({**claimed.options, "if_busy": IfBusy.QUEUE})
        if claimed.attempt > 1:
            options.queue_timeout = Options.queue_timeout
        story = Story(claimed.turn_id, name_of(fn), self._node.name, None, options.lane)
        story.continue_from(claimed.attempt, claimed.registered_at, claimed.timeline)
        run = self._roster.live[story.id] = Run(self._node, supervisor, story, options)
        run.attempt = Attempt(
            store=self._store.resumables,
            name=claimed.name,
            arguments=claimed.arguments,
            number=claimed.attempt,
            progress=claimed.progress,
            earlier_age=max(0.0, time.time() - claimed.registered_at),
        )
        for call in claimed.calls:
            run.bill.rows[call.id] = call
            run.bill.charge(call.cost)
        if options.lane is not None:
            supervisor.gates[options.lane].enrol_anyway()
            self._last_resumed[options.lane] = run.id
        work = Work(fn, tuple(json.loads(claimed.arguments)), self._context.copy())
        supervisor.registered(run, work, has_keys=claimed.has_keys)
        supervisor.go_ahead(run)
