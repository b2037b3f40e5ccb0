"""An MCP stdio client whose server can't outlive the turn. The server needs: pip install mcp

MCP over stdio is a JSON-RPC message on each line, so `open_command` is all that it takes.
"""

import itertools
import json
import sys

import trio

import trioturns

SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("example")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run()
"""
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "x", "version": "1"},
}


async def use_the_server():
    async with trioturns.open_command([sys.executable, "-c", SERVER]) as server:
        ids = itertools.count()

        async def send(**message):
            await server.stdin.send_all(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

        async def call(method, params):
            await send(id=(number := next(ids)), method=method, params=params)
            while (reply := json.loads(await server.read_line())).get("id") != number:
                pass
            return reply["result"]

        await call("initialize", HELLO)
        await send(method="notifications/initialized")
        return await call("tools/call", {"name": "add", "arguments": {"a": 2, "b": 3}})


async def main():
    async with trioturns.open_node() as node:
        print((await node.run_turn(use_the_server))["content"][0]["text"])


if __name__ == "__main__":
    trio.run(main)
