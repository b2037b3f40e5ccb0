"""``python -m tests.simulation SEED`` prints one history, and ``--turns N`` soaks."""

import itertools
import logging
import multiprocessing

import click

from .checker import check
from .scenario import simulate


def judge(seed):
    logging.getLogger("trioturns").setLevel(logging.ERROR)
    try:
        return check(simulate(seed)), None
    except Exception as error:
        return 0, f"seed {seed}: {error!r}"


@click.command()
@click.argument("seed", type=int)
@click.option("--turns", type=int, help="Go on from SEED until this many turns have run.")
def main(seed, turns):
    if turns is None:
        history = simulate(seed)
        print(*history, sep="\n")
        return check(history)
    done = failed = 0
    with multiprocessing.Pool() as pool:
        for first in itertools.count(seed, 50):
            for count, failure in pool.imap(judge, range(first, first + 50)):
                done += count
                if failure is not None:
                    failed += 1
                    print(failure, flush=True)
            if done >= turns:
                break
    print(f"{first + 50 - seed} seeds, {done} turns, {failed} failures")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
