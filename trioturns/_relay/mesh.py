"""The links of one node, and the routes that they give: direct, or through one peer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._core.loop import Changes
from . import frames
from .frames import Frame, ProtocolError
from .handshake import Identity
from .link import Link

#: These go behind stops and receipts, on every link that they cross.
_BULK = frozenset({"values", "refusal", "event", "turns", "statistics", "send"})


class Route(NamedTuple):
    """A way to ``node``: over ``link``, whose peer is that node or forwards to it."""

    link: Link
    node: str

    def address(self, frame: Frame) -> Frame:
        if self.node != self.link.peer.node:
            frame["to"] = self.node
        return frame

    def send(self, frame: Frame) -> None:
        self.link.send(frames.encode(self.address(frame)), bulk=frame["type"] in _BULK)


class Handler(Protocol):
    def receive(self, route: Route, frame: Frame) -> None: ...

    def routes_lost(self, lost: Callable[[Route], bool]) -> None:
        """Frames to or from these routes may have been dropped."""

    def routes_gained(self) -> None: ...


class Mesh:
    handler: Handler

    def __init__(self, me: Identity) -> None:
        self.me = me
        #: Two nodes that dial each other at once keep both links. The newest is used.
        self.links: dict[str, list[Link]] = {}
        self.changes = Changes()

    def route(self, node: str) -> Route | None:
        if (links := self.links.get(node)) is not None:
            return Route(links[-1], node)
        for links in self.links.values():
            if node in links[-1].beyond:
                return Route(links[-1], node)
        return None

    def settled_links(self) -> int:
        """Count the peers that have told us which nodes lie beyond them."""
        return sum(links[-1].introduced for links in self.links.values())

    def reachable(self) -> set[str]:
        beyond = (links[-1].beyond for links in self.links.values())
        return set(self.links).union(*beyond) - {self.me.node}

    async def serve(self, link: Link) -> None:
        node = link.peer.node
        link.send(frames.encode({"type": "peers", "down": [], "up": list(self.links)}))
        self._tell_others(node, down=False, up=True)
        self.links.setdefault(node, []).append(link)
        try:
            self._gained()
            await link.run(self._receive)
        finally:
            self.links[node].remove(link)
            if not self.links[node]:
                del self.links[node]
            self._tell_others(node, down=True, up=node in self.links)
            self.handler.routes_lost(lambda route: route.link is link or (
                route.link.peer.node == node != route.node
            ))  # fmt: skip
            self._gained()

    def _tell_others(self, node: str, *, down: bool, up: bool) -> None:
        text = frames.encode({"type": "peers", "down": [node] * down, "up": [node] * up})
        for other, links in self.links.items():
            for link in links if other != node else ():
                link.send(text)

    def _gained(self) -> None:
        self.handler.routes_gained()
        self.changes.notify()

    def _receive(self, link: Link, frame: Frame) -> None:
        if frame["type"] == "peers":
            self._note_peers(link, set(frame["down"]), frame["up"])
        elif (to := frame.pop("to", self.me.node)) == self.me.node:
            self.handler.receive(Route(link, frame.get("from", link.peer.node)), frame)
        elif "from" not in frame and to in self.links:  # One hop, never two.
            onward = {name: frame[name] for name in ("type", *frames.SCHEMAS[frame["type"]])}
            Route(self.links[to][-1], to).send(onward | {"from": link.peer.node})

    def _note_peers(self, link: Link, down: set[str], up: list[str]) -> None:
        link.introduced = True
        link.beyond -= down
        link.beyond.update(up)
        if len(link.beyond) > 100_000:
            raise ProtocolError("the peer claims too many links")
        if down:
            via = link.peer.node
            self.handler.routes_lost(
                lambda route: route.link.peer.node == via and route.node in down
            )
        self._gained()
