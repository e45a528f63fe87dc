"""The builds of `samples` and `stale` by simulated instruction cache misses (half an hour for clang)"""

from . import samples, stale
from .common import Bench


def run(bench: Bench) -> None:
    for benchmark in (samples, stale):
        for contest in benchmark.contests(bench):
            contest.by_cachegrind()
