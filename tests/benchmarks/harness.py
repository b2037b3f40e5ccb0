"""Measuring contenders in turn, so that each sees the same machine."""

import gc
import statistics
import time

import attrs

RESULTS = []


@attrs.frozen
class Result:
    name: str
    unit: str
    ours: float
    baseline: str | None = None
    theirs: float | None = None
    #: Such as "<= 1.5x" for the ratio, or "<= 5" for the figure itself.
    target: str | None = None

    @property
    def ratio(self):
        return self.ours / self.theirs if self.theirs else None

    @property
    def met(self):
        if self.target is None:
            return None
        sign, bound = self.target.split()
        figure = self.ratio if bound.endswith("x") else self.ours
        return (
            figure <= float(bound.rstrip("x"))
            if sign == "<="
            else figure >= float(bound.rstrip("x"))
        )

    def row(self):
        versus = "" if self.baseline is None else f"{self.baseline}: {figure(self.theirs)}"
        ratio = "" if self.ratio is None else f"{self.ratio:.3g}x"
        target = "" if self.target is None else self.target + ("" if self.met else " **missed**")
        return f"| {self.name} | {figure(self.ours)} {self.unit} | {versus} | {ratio} | {target} |"


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def record(*fields, **named):
    RESULTS.append(Result(*fields, **named))
    print(RESULTS[-1].row(), flush=True)


async def interleave(rounds, *contenders):
    """Await each contender in each round, after one to warm up, and return their medians."""
    samples = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, found in zip(contenders, samples, strict=True):
            if rounds < 50:
                gc.collect()
            found.append(await contender())
    return [statistics.median(found[1:]) for found in samples]


def timed(fn, *args, times=1, per=1, unit=1e6, clock=time.perf_counter):
    """Make a contender that gives the time of one of ``times * per`` operations."""

    async def contender():
        began = clock()
        for _ in range(times):
            await fn(*args)
        return (clock() - began) / times / per * unit

    return contender


def percentile(samples, share):
    return sorted(samples)[min(len(samples) - 1, int(len(samples) * share))]


def cpu_seconds(pid):
    """The CPU time of another process, threads that have ended included."""
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) gives on Linux.
