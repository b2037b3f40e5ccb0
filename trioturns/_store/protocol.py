"""What a node asks of its store. What the store tells the node is in `news.py`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import attrs

from .._core.attempts import Attempt, AttemptStore
from .._core.calls import Call
from .._core.lifecycle import Reason, State, Status
from .._core.money import Budget
from .._core.story import Story
from .._core.turn_options import Options
from .inspections import Inspections
from .news import News
from .records import Records
from .requesters import SYSTEM, Requester, System, may_act

__all__ = [
    "SYSTEM",
    "Entry",
    "Requester",
    "SharedStore",
    "Store",
    "System",
    "TurnInfo",
    "Whereabouts",
    "may_act",
]


@attrs.frozen(kw_only=True)
class TurnInfo:
    """A live turn. ``node`` is its node's name, and ``age`` counts from its registration."""

    id: str
    node: str
    state: State
    age: float
    keys: tuple[str, ...] = attrs.field(repr=False)
    owner: str | None = attrs.field(repr=False)
    lane: str | None = attrs.field(repr=False)
    tags: Mapping[str, str] = attrs.field(repr=False)
    #: The name of its function, and the id of its parent. An older trioturns tells neither.
    name: str | None = None
    parent: str | None = None


@attrs.frozen
class Listing:
    """The live turns in a store. The ages are all of one moment, so that they can be compared."""

    others: list[TurnInfo]
    #: A node knows its own turns better than the store does, but for this.
    own_ages: dict[str, float]


@attrs.frozen
class Whereabouts:
    """What the store knows of a turn, live or lately ended."""

    state: State
    status: Status | None
    node_alive: bool
    #: The id of its node. It is empty between the attempts of a resumable turn.
    node: str
    attempt: int
    #: Once it has ended, its `Ending.left`.
    left: int = 0


@attrs.frozen(kw_only=True)
class Contender:
    """What a live turn has and waits for. ``node`` is its node's id."""

    id: str
    node: str
    parent: str | None
    #: For each key that it waits for, the turn just ahead of it.
    behind: Mapping[str, str]
    lane: str | None
    #: The limit of its lane, if that is shared.
    shared_limit: int | None
    #: It needs no slot that it lacks. If it does not own its slot, it has borrowed it.
    working: bool
    owns_slot: bool


@attrs.define(eq=False)
class StoredQuestion:
    """A question of one of this node's turns. The last turn that shows it is its home."""

    id: str
    shown_in: list[str]
    on_answer: Callable[[bytes], object]
    #: The number of its home's attempt, if it is to outlast that. Then its answer is not sealed.
    attempt: int = 0
    #: Tells it from an earlier question with the same id.
    asking: str = attrs.Factory(lambda: os.urandom(8).hex())
    closed: bool = False

    @property
    def home(self) -> str:
        return self.shown_in[-1]


class QuestionStore(Protocol):
    """The open questions of all nodes on a shared store."""

    async def open(self, question: StoredQuestion) -> None:
        """Wait until it can be answered, however long the store is down. `close` must follow.

        It raises `ValueError` if the database can't hold its id.
        """

    def close(self, question: StoredQuestion) -> None:
        """Take no more answers to it."""

    def leave_open(self, question: StoredQuestion) -> None:
        """Forget it here, and let it take an answer for its turn's next attempt."""

    async def withdraw(self, question: StoredQuestion) -> None:
        """`close` it, and wait until an answer that came just in time has been given."""

    async def answer(self, turn_id: str, question_id: str, encoded: bytes, by: Requester) -> bool:
        """Answer a question of any node's, and tell whether this is the answer that counts."""


class ResumableStore(AttemptStore, Protocol):
    """The resumable turns of all nodes on a shared store."""

    def look(self) -> None:
        """Claim the turns on offer for which this node has room. Each comes as `TurnClaimed`."""


class Entry(Protocol):
    """A turn of this node, as the store sees it."""

    id: str
    options: Options
    story: Story
    attempt: Attempt | None

    @property
    def state(self) -> State: ...


class Store(Protocol):
    """Keys, fences and the journal.

    A method that is awaited raises `StoreUnavailable` if the store is down, unless it says
    otherwise. A sync one returns at once, and takes effect as soon as it can.
    """

    records: Records

    def joined(
        self, tell: Callable[[News], None], address: Callable[[], str | None]
    ) -> AbstractAsyncContextManager[None]:
        """Be on the store for the length of a block, which all other calls are inside.

        ``tell`` is given each piece of news. ``address`` says where other nodes can dial this one.
        """

    async def register(
        self, turn: Entry, *, wait: bool, eager: bool, take_slot: bool, budget: Budget | None
    ) -> bool:
        """Join the queue of each of the turn's keys, and tell whether it holds them all.

        Without ``wait`` it holds them or is refused. ``eager`` says that its body will
        begin at once if it does, with no `SharedStore.begin`. ``take_slot`` takes a free slot
        of its shared lane. If there is none, a turn that can ``wait`` has not begun after all,
        and any other is refused. So is a turn whose owner has used up ``budget``,
        against which a child is not counted.

        If this raises, also `trio.Cancelled`, it leaves nothing behind.
        """

    def displace(self, turn: Entry) -> None:
        """Stop, as ``replaced``, every turn ahead of this one for its first key."""

    def note(self, turn: Entry, *, committed: bool = False) -> None:
        """Record the turn's state."""

    async def release(self, story: Story) -> None:
        """Free all that a turn holds, and put its finished story in the history.

        This never raises. If the store is down it returns, and the release is written later.
        """

    async def fence(self, turn: Entry) -> int | None:
        """Return the next fence, or `None` if the turn no longer holds its keys."""

    def local_turns(self, key: str) -> list[str]:
        """List this node's turns that hold or wait for ``key``, in order."""

    async def just_ahead(self, turn: Entry) -> list[str]:
        """List the turn that is just ahead of this one in each queue that it does not head."""

    async def open_call(self, call: Call, owner: str | None, budget: Budget | None) -> None:
        """Store a journal row, or raise `OverBudget` if the owner has no room for all of it."""

    def settle_call(self, call: Call, owner: str | None, sent: bool) -> None:
        """Store a row's final form, whether or not it was opened. Remove one that was not sent."""


class SharedStore(Store, Protocol):
    """A store that other nodes see too."""

    #: The ids of the nodes that are on it.
    members: Collection[str]
    inspections: Inspections
    #: How many turns on offer the node would take, by lane. It sets this before it joins.
    room: Callable[[], Mapping[str | None, int]]

    @property
    def questions(self) -> QuestionStore: ...

    @property
    def resumables(self) -> ResumableStore: ...

    async def hand_over(self, turn: Entry, *, began: bool, died: bool) -> None:
        """`release` for an attempt that is not its turn's last. The turn keeps its keys."""

    def has_begun(self, turn: Entry) -> bool:
        """Tell whether its ``eager`` start has recorded all that `begin` would."""

    async def begin(self, turn: Entry) -> None:
        """Record that the body may begin, which a survivor must know if this node dies.

        This waits for as long as the store is down. The turn's own timer bounds it.
        """

    def request_slot(self, turn: Entry, *, first: bool = False) -> None:
        """Join the queue of the turn's shared lane. `SlotAnswered` follows, once it is stored.

        If the turn took a slot as it registered, `SlotGranted` comes at once instead. With
        ``first`` it goes ahead of all who did not say so.
        """

    def give_up_slot(self, turn: Entry) -> None:
        """Free the turn's slot in its shared lane, or its place in the queue. It may ask again."""

    async def contenders(self) -> list[Contender]:
        """List the children that wait, on any node, and the turns that they may depend on."""

    def set_lane(self, lane: str, *, limit: int | None = None, pause: float = 0) -> None: ...

    async def stop(
        self, turn_id: str, reason: Reason, force: bool, by: Requester
    ) -> Whereabouts | None:
        """Store a stop for the turn's node to find."""

    async def stop_key(self, key: str, reason: Reason, force: bool, by: Requester) -> list[str]:
        """Store a stop for each turn that holds or waits for ``key``, and list them.

        If the reason is ``gone``, every other node is told `KeyGone`.
        """

    async def find(self, turn_id: str, by: Requester) -> Whereabouts | None: ...

    async def turns(self, key: str | None, owner: str | None) -> Listing: ...
