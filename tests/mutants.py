"""Breaks each guarantee in a copy of the source, and checks that its test then fails.

Run with: nox -s mutants -- [GUARANTEE ...]
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

import trio

import trioturns
from tests.helpers import ROOT


class Mutant(NamedTuple):
    guarantee: int
    test: str
    path: str
    old: str
    new: str


MUTANTS = [
    Mutant(
        1,
        "core/test_lifecycle.py::test_a_stop_before_the_body_means_no_body",
        "_core/task.py",
        "        if reason is None:\n            _begin",
        "        if True:\n            _begin",
    ),
    Mutant(
        2,
        "core/test_lifecycle.py::test_every_turn_finishes_exactly_once",
        "_core/run.py",
        "self.host.announce(self, _FINISHED)",
        "self.admitted and self.host.announce(self, _FINISHED)",
    ),
    Mutant(
        3,
        "core/test_lifecycle.py::test_the_deadline_counts_from_the_start_of_the_body",
        "_core/task.py",
        "now() + run.options.timeout",
        "run.registered_at + run.options.timeout",
    ),
    Mutant(
        4,
        "core/test_lifecycle.py::test_the_first_reason_wins",
        "_core/run.py",
        "        if force and self.ladder",
        "        self.signal._fired = reason\n        if force and self.ladder",
    ),
    Mutant(
        5,
        "core/test_lifecycle.py::test_a_body_that_swallows_the_stop_is_still_stopped",
        "_core/lifecycle.py",
        "(BodyEnd.RETURNED, True, False): None",
        "(BodyEnd.RETURNED, True, False): Status.COMPLETED",
    ),
    Mutant(
        6,
        "core/test_lifecycle.py::test_a_stop_never_hits_a_later_turn_on_the_key",
        "_node/ids.py",
        "self._count += 1",
        "self._count = 1",
    ),
    Mutant(
        7,
        "core/test_lifecycle.py::test_a_crash_touches_no_sibling",
        "_core/task.py",
        '    LOGGER.error("turn %s crashed',
        '    raise crash\n    LOGGER.error("turn %s crashed',
    ),
    Mutant(
        7,
        "node/test_ctrl_c.py::test_a_second_ctrl_c_is_force",
        "_node/closing.py",
        "stop_all(Reason.SHUTDOWN, force=True)",
        "stop_all(Reason.SHUTDOWN)",
    ),
    Mutant(
        8,
        "work/test_threads.py::test_a_deaf_thread_is_held_with_its_lane_and_keys",
        "_work/thread.py",
        "limiter=limiter)",
        "limiter=limiter, abandon_on_cancel=True)",
    ),
    Mutant(
        9,
        "core/test_children.py::test_stopping_the_root_ends_every_generation_from_the_youngest",
        "_node/admission.py",
        "            elder.adopt(run, region)",
        "            pass",
    ),
    Mutant(
        10,
        "core/test_steps.py::test_finalizers_run_newest_first_whatever_the_others_do",
        "_core/task.py",
        "            ledger.stop_children(Reason.STOPPED)",
        "            break",
    ),
    Mutant(
        11,
        "core/test_closing.py::test_closing_refuses_drains_and_then_stops",
        "_node/closing.py",
        "if self._drain:",
        "if False:",
    ),
    Mutant(
        12,
        "work/test_trees.py::test_no_kind_of_descendant_survives",
        "_work/keeper/serve.py",
        "if portable or not become_subreaper()",
        "if True",
    ),
    Mutant(
        13,
        "work/test_trees.py::test_force_cuts_the_grace_of_a_tree_short",
        "_work/commands.py",
        "lambda: job.end(0)",
        "lambda: None",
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
        "_node/runner.py",
        "None if lost else await self.store.fence(run)",
        "1",
    ),
    Mutant(
        15,
        "core/test_ladder.py::test_deaf_work_is_abandoned_and_keeps_its_lane_and_keys",
        "_node/runner.py",
        "                self.held.add(run)",
        '                self.held.add(run)\n                self.admission.gates["one"].leave(run)',
    ),
    Mutant(
        16,
        "node/test_intake.py::test_failures_and_deadlines_are_retried_but_stops_and_commits_are_not",
        "_node/intake.py",
        "(Status.FAILED, Status.DEADLINE)",
        "(Status.FAILED, Status.DEADLINE, Status.STOPPED)",
    ),
    Mutant(
        17,
        "store/test_faults.py::test_after_an_outage_nodes_give_up_their_turns_but_judge_nobody",
        "_store/session.py",
        "if self._may_judge(lease, now)",
        "if True",
    ),
    Mutant(
        18,
        "relay/test_stops.py::test_a_stop_crosses_one_peer_and_not_two",
        "_relay/mesh.py",
        'elif "from" not in frame and to in self.links',
        "elif False",
    ),
    Mutant(
        19,
        "relay/test_stops.py::test_an_owned_turn_answers_only_its_owner_and_the_check_sends_nothing",
        "_node/ids.py",
        "if by is SYSTEM or",
        "if True or",
    ),
    Mutant(
        20,
        "relay/test_stops.py::test_with_a_store_a_stop_survives_a_broken_link",
        "_node/requests.py",
        "self._tasks.start_soon(_store_quietly, stop, store)",
        "pass",
    ),
    Mutant(
        21,
        "relay/test_safety.py::test_a_wrong_secret_or_a_proof_for_the_other_role_is_denied",
        "_relay/frames.py",
        '{VERSION}", role, ',
        '{VERSION}", ',
    ),
    Mutant(
        22,
        "model/test_model.py::test_a_call_that_is_never_answered_is_unknown_and_one_never_sent_is_free",
        "http/_transport.py",
        "is None and not self._lease.sent",
        "is None",
    ),
    Mutant(
        23,
        "model/test_converse.py::test_done_running_and_waiting_get_three_true_results",
        "model/_converse.py",
        '    result["content"] = INTERRUPTED\n',
        "",
    ),
    Mutant(
        24,
        "test_privacy.py::test_content_reaches_no_log_span_repr_event_frame_or_file",
        "_core/crashes.py",
        "type(first).__qualname__,",
        "repr(first),",
    ),
    Mutant(
        24,
        "test_privacy.py::test_the_nodes_own_crash_shows_no_content",
        "_core/services.py",
        "crash.__suppress_context__ = True",
        "pass",
    ),
]


async def verdict(mutant):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("trioturns", "tests"):
            shutil.copytree(ROOT / name, f"{folder}/{name}")
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = pathlib.Path(folder, "trioturns", mutant.path)
        if source.read_text().count(mutant.old) != 1:
            return "STALE: its text is not in the source just once"
        source.write_text(source.read_text().replace(mutant.old, mutant.new))
        argv = [sys.executable, "-m", "pytest", "-x", "-k", "not postgres", f"tests/{mutant.test}"]
        env = {**os.environ, "PYTHONPATH": folder}
        try:  # Under a keeper of the sound source, so what a mutant lets escape is still cleared.
            done = await trioturns.run_command(argv, cwd=folder, env=env, check=False, timeout=60)
        except subprocess.TimeoutExpired:
            return "HANGS: its test must fail, and not wait for ever"
        return (
            "caught" if done.returncode == 1 else f"SURVIVED: pytest exited with {done.returncode}"
        )


async def main(wanted):
    async def judge(mutant):
        found = await verdict(mutant)
        print(f"{mutant.guarantee:2} {found}")
        return found.startswith("caught")

    mutants = [mutant for mutant in MUTANTS if not wanted or str(mutant.guarantee) in wanted]
    async with (
        trioturns.open_node(lanes={"l": 2}) as node,
        node.intake(judge, mutants, lane="l") as results,
    ):
        return all([ending.unwrap() async for _, ending in results])


if __name__ == "__main__":
    sys.exit(0 if trio.run(main, sys.argv[1:]) else 1)
