"""Choosing a proxy from the environment, by the rules that httpx has for ``NO_PROXY``."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping

Origin = tuple[str, str, int | None]


def proxy_for(origin: Origin, settings: Mapping[str, str]) -> str | None:
    """``settings`` is what `urllib.request.getproxies` gives."""
    proxy = settings.get(origin[0]) or settings.get("all")
    exceptions = filter(None, map(str.strip, settings.get("no", "").lower().split(",")))
    if not proxy or any(_covers(exception, origin) for exception in exceptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(exception: str, origin: Origin) -> bool:
    scheme, host, port = origin
    named_scheme, _, name = exception.rpartition("://")
    if not _is_address(name.partition("/")[0]) and name.rpartition(":")[2].isdigit():
        name, _, named_port = name.rpartition(":")
        if int(named_port) != port:
            return False
    name = name.partition("/")[0].strip("[]")
    if named_scheme not in ("", "all", scheme):
        return False
    if not named_scheme and name != "localhost" and not _is_address(name):
        name = f"*{name.lstrip('*')}"
    if name.startswith("*."):  # Its subdomains only.
        return host.endswith(name[1:])
    if name.startswith("*"):
        return name == "*" or f".{host}".endswith(f".{name[1:]}")
    return name in ("", host)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
