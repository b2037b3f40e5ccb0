"""PostgreSQL must use its indexes also when its statistics say that the tables are empty."""

import contextlib
import re

import trioturns
from tests.helpers import forever
from trioturns._store.postgres import Postgres


async def test_no_statement_reads_all_turns_or_claims(postgres, monkeypatch):
    def record(database, statement, parameters):
        if re.search("trioturns_(turns|claims)", statement) and "CREATE" not in statement:
            statements[statement] = parameters
        return execute(database, statement, parameters)

    store, statements, execute = postgres.new_database(), {}, Postgres._execute
    monkeypatch.setattr(Postgres, "_execute", record)
    async with trioturns.open_node(
        store=store, lanes={"l": trioturns.Lane(1, shared=True)}
    ) as node:
        for _ in range(3):
            await node.start_turn(forever, keys=["k"], if_busy="replace", lane="l")
        await node.turns(key="k")
        await node.stop_key("k")
    assert len(statements) > 10
    with contextlib.closing(Postgres(store)) as database:
        for preparation in ("ANALYZE", "DELETE FROM trioturns_turns", "VACUUM ANALYZE"):
            execute(database, preparation, [])
            for statement, parameters in statements.items():
                rows = execute(database, f"EXPLAIN {statement}", parameters)
                plan = "\n".join(line for (line,) in rows)
                whole = r"(Seq Scan on|using) trioturns_(turns|claims)(_pkey)? .*$(?!\s+Index Cond)"
                assert not re.search(whole, plan, re.MULTILINE), f"{statement}\n{plan}"
