"""The cost and the worth of instrumenting the first workload, beside llvm-bolt (21 GB for clang)"""

import statistics
from collections.abc import Iterator

from .common import HOSTS, Bench, Program, compared, table
from .measure import cost_of


def run(bench: Bench) -> None:
    program = bench.headline()
    table(f"Instrumenting {program}", ["", "hotlink", "llvm-bolt", "Ratio"], rows(program))


def rows(program: Program) -> Iterator[list[str]]:
    ours, theirs = program.path("counting"), program.path("bolt-counting")
    folder, fdata = program.path("counts"), program.path("bolt.fdata")
    bolt = cost_of(program.bolt_instrument_command(theirs, fdata))
    for host, options in HOSTS.items():
        link = program.link_command("counting", f"instrument={folder}", *options)
        yield [f"Time added to a plain link, {host}", *compared(program.seconds_added(link), bolt.seconds, "s")]
        peak = cost_of(link, whole_tree=True).peak_bytes
        yield [f"Peak memory, {host}", *compared(peak / 1e9, bolt.peak_bytes / 1e9, "GB")]

    times = [
        [cost_of(program.run_command("train", binary)).seconds for binary in (program.plain(), ours, theirs)]
        for _ in range(program.bench.rounds)
    ]
    slowdown, bolt_slowdown = (statistics.median(row[column] / row[0] for row in times) for column in (1, 2))
    yield ["Training run against the plain link", *compared(slowdown, bolt_slowdown, "times")]

    program.link("from-ours", f"profile={folder}")
    program.link("from-theirs", f"profile={fdata}")
    outputs = program.path("from-ours"), program.path("from-theirs")
    yield ["Run time when hotlink optimizes with this profile", *program.race(*outputs), ""]
