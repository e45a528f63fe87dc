"""The time that verifying each optimized workload takes, beside that of its link"""

import statistics

from .common import Bench, Program, compared, table
from .measure import Command, cost_of


def run(bench: Bench) -> None:
    rows = (row(Program(bench, name, arch)) for name in bench.workloads for arch in bench.arches)
    table("Verification", ["Workload", "Verifying", "The optimizing link", "Ratio"], rows)


def row(program: Program) -> list[str]:
    def seconds(command: Command) -> float:
        return statistics.median(cost_of(command).seconds for _ in range(program.bench.rounds))

    hotlink, before, after = program.bench.hotlink, program.with_relocations(), program.path("rewritten")
    cost_of([hotlink, "rewrite", before, "-o", after, f"--profile={program.profile()}"])
    link = program.link_command("hotlink", f"profile={program.profile()}")
    return [str(program), *compared(seconds([hotlink, "verify", before, after]), seconds(link), "s")]
