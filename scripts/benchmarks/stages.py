"""The time of each stage of a rewrite of the first workload, and how much of it only one core works on"""

import json
import os
from collections.abc import Iterator

from .common import Bench, Failed, Program, output_of, table
from .measure import Command, cost_of


def run(bench: Bench) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        raise Failed(["stages"], 1, "this benchmark needs two cores")
    program = bench.headline()
    jobs = {
        "Optimizing": [f"--profile={program.trained_folder()}", "--use-old-text"],
        "Instrumenting": [f"--instrument={program.path('counts')}"],
    }
    for name, options in jobs.items():
        header = ["Stage", "Time", "CPU time", "Serial", "Serial share"]
        table(f"{name} {program} on two threads", header, rows(program, options))


def rows(program: Program, options: list[str]) -> Iterator[list[str]]:
    bench, report = program.bench, program.path("stages.json")
    rewrite: Command = [bench.hotlink, "rewrite", program.with_relocations(), "-o", program.path("staged")]
    rewrite = [*rewrite, "--threads=2", *options]

    def stages() -> list[tuple[str, float, float]]:
        output_of([*rewrite, f"--report={report}"])
        return [(it["name"], it["seconds"], it["cpu_seconds"]) for it in json.loads(report.read_text())["stages"]]

    runs = [stages() for _ in range(bench.rounds)]
    yield from (row(*stage) for stage in min(runs, key=lambda run: sum(stage[1] for stage in run)))
    # A report takes time of its own.
    whole = min((cost_of(rewrite) for _ in range(bench.rounds)), key=lambda cost: cost.seconds)
    yield row("All, with reading and writing the file", whole.seconds, whole.cpu_seconds)


def row(name: str, seconds: float, cpu_seconds: float) -> list[str]:
    # Whenever one of two threads is idle, the other works alone. So other load on the machine counts as serial.
    serial = min(max(2 * seconds - cpu_seconds, 0), cpu_seconds)
    share = f"{serial / cpu_seconds:.0%}" if cpu_seconds >= 0.01 else ""
    return [name.capitalize(), *(f"{time:.2f} s" for time in (seconds, cpu_seconds, serial)), share]
