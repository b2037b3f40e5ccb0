"""The options that name a cluster, and joining it as a node that runs no turns."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pathlib
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Final, Literal, TypeVar

import attrs
import click
import trio

import trioturns

from .output import plain

F = TypeVar("F", bound=Callable[..., Any])

NODE_NAME: Final = "trioturns-cli"
CONNECT_TIMEOUT: Final = 6.0
EXIT_UNREACHABLE: Final = 3
EXIT_INTERRUPTED: Final = 130

#: What the library's errors say about its arguments, and what they must say here.
_AS_OPTIONS: Final = {
    r"^(store|listen|advertise|name|key|owner)\b": r"--\1",
    r"^a peer\b": "--peer",
    r"use tls= and wss://": "use wss://, and --tls-cert to serve it",
    r"allow_plaintext=True": "--allow-plaintext",
    r"None, a pathlib\.Path": "a file",
    r": for a store in memory, pass store=None": "",
}


class UserPath(click.Path):
    """No shell expands the ``~`` in ``--option=~/file``, or in a variable."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


FILE = UserPath(exists=True, dir_okay=False, path_type=pathlib.Path)


class Problem(click.ClickException):
    """One line on stderr, and an exit code."""

    def __init__(self, message: object, exit_code: int = 2) -> None:
        super().__init__(plain(message))
        self.exit_code = exit_code  # type: ignore[misc]


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """A click option that can also be set by its ``TRIOTURNS_*`` variable."""
    variable = "TRIOTURNS_" + (names[0] if names else flag[2:]).upper().replace("-", "_")
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


@attrs.frozen(repr=False)
class Cluster:
    """How to reach the nodes, as the options gave it."""

    peers: tuple[str, ...]
    store: str | None
    secret_file: pathlib.Path | None
    tls_ca: pathlib.Path | None
    allow_plaintext: bool

    def secret(self) -> str | None:
        if self.secret_file is not None:
            return self.secret_file.read_text(encoding="utf-8-sig")
        return os.environ.get("TRIOTURNS_SECRET") or None

    def relay(self, server_tls: ssl.SSLContext | None = None, **listening: Any) -> trioturns.Relay:
        if (secret := self.secret()) is None:
            raise Problem("the relay needs its secret: set TRIOTURNS_SECRET, or --secret-file")
        client_tls = None if self.tls_ca is None else ssl.create_default_context(cafile=self.tls_ca)
        return trioturns.Relay(
            secret=secret,
            peers=[url for given in self.peers for url in given.split(",") if url.strip()],
            tls=tuple(context for context in (server_tls, client_tls) if context is not None),
            allow_plaintext=self.allow_plaintext,
            **listening,
        )

    def location(self, *, must_exist: bool) -> str | pathlib.Path | None:
        text = (self.store or "").strip()
        if not text or ("://" in text and not text.lower().startswith("sqlite:///")):
            return text or None
        path = pathlib.Path(text.partition(":///")[2] or text).expanduser()
        # A mistyped URL must not be quoted.
        if re.search(r"password\s*=|:.*@", str(path)) and not path.exists():
            raise Problem("--store must be a file or a URL, like postgresql://host/database")
        if must_exist and not path.exists():  # A typing mistake must not make an empty store.
            raise Problem(f"there is no store at {path.absolute()}")
        return path

    @contextlib.asynccontextmanager
    async def joined(
        self, *, writes: Literal["no", "if allowed", "yes"] = "no", relay: bool = True
    ) -> AsyncIterator[trioturns.Node]:
        """Open a node on the cluster. Unless it ``writes``, it needs only to read the store."""
        if not self.peers and not self.store:
            raise Problem("name the cluster with --peer ws://host:port, --store, or both")
        logging.getLogger("trioturns").addHandler(logging.NullHandler())
        async with contextlib.AsyncExitStack() as stack:
            with bad_settings():
                links = self.relay() if relay and (self.peers or self.secret()) else None
                node = await self._open(stack, links, writes)
            if links is not None:
                await self._wait_for_links(node)
            yield node

    async def _open(
        self, stack: contextlib.AsyncExitStack, relay: trioturns.Relay | None, writes: str
    ) -> trioturns.Node:
        store = self.location(must_exist=True)
        opening = functools.partial(
            trioturns.open_node, name=NODE_NAME, store=store, recover=False, adopt=False
        )
        if store is not None and writes != "no":
            try:
                # A mistyped name must not make a store. Nor must a mere look upgrade an old one,
                # which has no history to read.
                async with opening(read_only=True) as looker:
                    if writes == "if allowed":
                        await looker.history(limit=1)
                return await stack.enter_async_context(opening(relay=relay))
            except trioturns.StoreUnavailable as error:
                if writes == "yes" and not self.peers:
                    raise
                if writes == "yes":  # A stop is most wanted when things are going wrong.
                    click.echo(f"Warning: {plain(error)}. Only the relay is used.", err=True)
                    return await stack.enter_async_context(opening(relay=relay, store=None))
        return await stack.enter_async_context(opening(relay=relay, read_only=store is not None))

    async def _wait_for_links(self, node: trioturns.Node) -> None:
        with trio.move_on_after(CONNECT_TIMEOUT):
            while any(not (link.connected or link.error) for link in node.statistics().links):  # noqa: ASYNC110
                await trio.sleep(0.002)
            await node.relay.wait_connected(sum(link.connected for link in node.statistics().links))
        links = node.statistics().links
        failures = [
            f"can't reach {link.url}: {link.error or 'no answer'}"
            for link in links
            if not link.connected
        ]
        if len(failures) == len(links) and not self.store:
            raise Problem("; ".join(failures), EXIT_UNREACHABLE)
        for failure in failures:
            click.echo(f"Warning: {plain(failure)}", err=True)


@contextlib.contextmanager
def bad_settings() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, OSError) as error:
        message = str(error)
        for pattern, words in _AS_OPTIONS.items():
            message = re.sub(pattern, words, message)
        raise Problem(message) from None


def cluster_command(fn: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Make a command of an async function that takes a `Cluster`, and returns its exit code."""

    @option("--peer", "peers", multiple=True, metavar="URL", help="A node or hub to dial.")
    @option("--store", metavar="URL", help="The cluster's store: a SQLite file, or a URL.")
    @option("--secret-file", type=FILE, help="The relay's secret. Or set TRIOTURNS_SECRET.")
    @option("--tls-ca", type=FILE, help="Trust this authority for wss:// peers.")
    @option("--allow-plaintext", is_flag=True, help="Allow ws:// off loopback.")
    @functools.wraps(fn)
    def command(**options: Any) -> None:
        cluster = Cluster(*(options.pop(field.name) for field in attrs.fields(Cluster)))
        try:
            code = trio.run(functools.partial(fn, cluster, **options))
        except trioturns.StoreUnavailable as error:
            raise Problem(error, EXIT_UNREACHABLE) from None
        except KeyboardInterrupt:
            code = EXIT_INTERRUPTED
        except BaseExceptionGroup as group:  # Ctrl-C in a nursery.
            if group.split(KeyboardInterrupt)[1] is not None:
                raise
            code = EXIT_INTERRUPTED
        raise SystemExit(code or 0)

    return command
