"""Mutants for the guarantees about the store."""

from . import Mutant

MUTANTS = [
    Mutant(
        25,
        "store/test_cluster.py::test_a_receipt_from_the_store_counts_what_the_turn_has_left",
        "_store/history.py",
        "left_alive = ending.left_alive",
        "left_alive = 0",
    ),
    Mutant(
        14,
        "store/test_conformance.py::test_a_waiter_for_two_keys_is_not_overtaken",
        "_store/keys.py",
        "            free = False",
        "            pass",
    ),
    Mutant(
        14,
        "store/test_cluster.py::test_a_node_paused_past_its_lease_cannot_commit",
        "_node/supervisor.py",
        "None if run.signal.reason is Reason.LOST else await self._store.fence(run)",
        "1",
    ),
    Mutant(
        17,
        "store/test_faults.py::test_after_an_outage_nodes_give_up_their_turns_but_judge_nobody",
        "_store/lease.py",
        'if self._may_judge(row["lease"])',
        "if True",
    ),
    Mutant(
        17,
        "store/test_leases.py::test_a_node_that_was_paused_and_that_nobody_judged_keeps_its_turns",
        "_store/lease.py",
        "await _while_awake(self._length / 10, renewed_since)",
        "pass",
    ),
    Mutant(
        17,
        "store/test_leases.py::test_a_turn_whose_node_had_an_on_end_waits_for_a_node_that_has_one",
        "_store/membership.py",
        "(has_on_end <= $given(has_on_end) OR",
        "(true OR",
    ),
    Mutant(
        36,
        "store/test_concurrency.py::test_a_lock_holds_up_neither_other_nodes_nor_its_own_nodes_lease",
        "_store/outbox.py",
        'return f"node {node}"',
        'return "key a"',
    ),
    Mutant(
        36,
        "store/test_concurrency.py::test_a_value_that_the_database_rejects_fails_only_its_own_caller",
        "_store/outbox.py",
        "if len(batch) != 1:",
        "if not batch:",
    ),
    Mutant(
        36,
        "store/test_failing_writes.py::test_a_release_that_always_fails_holds_up_no_other",
        "_store/outbox.py",
        "if request.kept and request.failures < TRIES_IN_ORDER:",
        "if request.kept:",
    ),
    Mutant(
        37,
        "store/test_rare_breaks.py::test_only_the_head_of_a_keys_queue_can_commit",
        "_store/queues.py",
        "claim.seq > {_FIRST",
        "claim.seq < {_FIRST",
    ),
    Mutant(
        37,
        "store/test_hosting.py::test_a_failover_to_a_standby_that_lagged",
        "_store/membership.py",
        "self._turns.reconcile(turns)",
        "pass",
    ),
    Mutant(
        37,
        "store/test_hosting.py::test_a_failover_to_a_standby_that_lagged",
        "_store/procedure.py",
        "WHERE server_started <> _started",
        "WHERE server_started = 0",
    ),
    Mutant(
        37,
        "store/test_hosting.py::test_a_commit_that_stopped_waiting_for_its_standby_does_not_count",
        "_store/procedure.py",
        "SET LOCAL client_min_messages = warning;",
        "",
    ),
    Mutant(
        41,
        "simulation/test_handovers.py::test_a_stop_outlasts_an_outage_in_which_the_turns_node_dies",
        "_node/requests.py",
        "store.resumables.stop(stop.turn_id, stop.reason)",
        "pass",
    ),
]
