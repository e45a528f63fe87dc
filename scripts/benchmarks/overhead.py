"""Time and memory of the first workload's links against the plain link's, and the time of its training run"""

import statistics
from collections.abc import Iterator

from .common import HOSTS, Bench, Program, table
from .measure import Command, cost_of


def run(bench: Bench) -> None:
    program = bench.headline()
    table(f"Against the plain link of {program}", ["", "Time", "CPU time", "Peak memory"], rows(program))


def rows(program: Program) -> Iterator[list[str]]:
    program.plain()
    plain = program.link_command("overhead")
    plain_peak = cost_of(plain, whole_tree=True).peak_bytes
    goals = {
        "Optimizing": f"profile={program.trained_folder()}",
        "Instrumenting": f"instrument={program.path('counts')}",
    }
    for name, goal in goals.items():
        for host, options in HOSTS.items():
            link = program.link_command("counting", goal, *options)
            peak = cost_of(link, whole_tree=True).peak_bytes
            memory = f"{peak / 1e9:.2f} GB ({peak / plain_peak:.2f})"
            yield [f"{name}, {host}", *times(program.bench, plain, link), memory]
    runs = (program.run_command("train", binary) for binary in (program.plain(), program.path("counting")))
    yield ["Training run", *times(program.bench, *runs), ""]


def times(bench: Bench, plain: Command, other: Command) -> Iterator[str]:
    """Each is a median, with that of its ratio to a plain run just before it."""
    pairs = [(cost_of(plain), cost_of(other)) for _ in range(bench.rounds)]
    for values in ([(a.seconds, b.seconds) for a, b in pairs], [(a.cpu_seconds, b.cpu_seconds) for a, b in pairs]):
        yield f"{statistics.median(b for _, b in values):.1f} s ({statistics.median(b / a for a, b in values):.2f})"
