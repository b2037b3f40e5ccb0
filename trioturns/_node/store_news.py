"""Acting on what the store tells the node."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from .._core.crashes import LOGGER
from .._core.lifecycle import Phase, Reason, State
from .._store import news
from .examining import Examiner
from .recovery import Recovery
from .requests import Requests
from .resuming import Resuming
from .roster import Roster
from .supervisor import TurnSupervisor

if TYPE_CHECKING:  # Only a node with a relay loads it.
    from .cluster import Cluster


@attrs.frozen
class NewsReader:
    """Gives each piece of news to the part that it is for."""

    _roster: Roster
    _supervisor: TurnSupervisor
    _recovery: Recovery
    _requests: Requests
    _cluster: Cluster | None
    _examiner: Examiner
    _resuming: Resuming

    def read(self, item: news.News) -> None:
        live, supervisor = self._roster.live, self._supervisor
        match item:
            case news.KeysGranted(turn_id) if turn_id in live:
                supervisor.keys_granted(live[turn_id])
            case news.SlotGranted(turn_id) if turn_id in live:
                supervisor.gates[str(live[turn_id].options.lane)].grant(live[turn_id])
            case news.SlotAnswered(turn_id) if turn_id in live:
                supervisor.slot_answered(live[turn_id])
            case news.StopRequested(turn_id, reason, force) if turn_id in live:
                (run := live[turn_id]).stop(reason, force=force)
                if run.state is State.FINALIZING:  # Too late, but whoever asked should know why.
                    supervisor.changed(run)
            case news.StopRequested(turn_id, Reason.GONE):
                self._roster.recent.drop_values(turn_id)
            case news.KeyGone(key, by):
                self._requests.forget_key(key, by)
            case news.LaneResized(lane, limit) if lane in supervisor.gates:
                supervisor.gates[lane].resized_elsewhere(limit)
            case news.LeaseLost():
                self._give_up_turns()
            case news.TurnClaimed():
                self._resuming.resume(item)
            case news.TurnsOnOffer(lanes):
                self._resuming.look_when_there_is_room(lanes)
            case news.TurnOrphaned(ending):
                self._recovery.take(ending)
            case news.FindingsWanted(turn_id, asker):
                self._examiner.answer_through_store(turn_id, asker)
            case news.PeersFound(urls) if self._cluster is not None:
                self._cluster.network.discovered(urls)

    def _give_up_turns(self) -> None:
        roster = self._roster
        runs = [run for run in roster.top_level() if run.life.phase is not Phase.REGISTERING]
        if any(not run.signal.stopped for run in runs):
            LOGGER.warning("node %s could not renew its lease: stopping its turns", roster.name)
        for run in runs:
            run.stop(Reason.LOST)
