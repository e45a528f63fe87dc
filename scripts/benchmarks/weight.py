"""The share of each workload's profile that is optimized, on x86-64"""

from .common import Bench, Program, table, weight_optimized


def run(bench: Bench) -> None:
    rows = (row(Program(bench, name, "x86_64")) for name in bench.workloads)
    table("Profile weight optimized", ["Workload", "Weight", "Functions moved", "Output"], rows)


def row(program: Program) -> list[str]:
    report = program.link("hotlink", f"profile={program.profile()}")
    weight = weight_optimized(report)
    return [program.name, weight, str(report["functions"]["moved"]), program.verdict(program.path("hotlink"))]
