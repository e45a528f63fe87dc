"""Run time on x86-64 against the plain link and against llvm-bolt, both tools with hotlink's profile"""

from .common import Bench, Program, table
from .measure import output_of


def run(bench: Bench) -> None:
    header = ["Workload", "hotlink against plain", "llvm-bolt against plain", "hotlink against llvm-bolt"]
    table("Run time", header, (row(Program(bench, name, "x86_64")) for name in bench.workloads))


def row(program: Program) -> list[str]:
    ours, theirs = program.path("hotlink"), program.path("bolt")
    program.link("hotlink", f"profile={program.trained_folder()}", "verify")
    output_of(program.bolt_command("bolt", program.profile()))
    return [program.name, *program.race(ours, theirs), *program.race(ours, baseline=theirs)]
