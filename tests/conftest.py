import os

import pytest

import trioturns


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    """Tests talk to loopback only, whatever proxy the machine has."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("TRIOTURNS_"):
            monkeypatch.delenv(name)


@pytest.fixture
async def node():
    async with trioturns.open_node(lanes={"one": 1, "two": 2}) as opened:
        yield opened
