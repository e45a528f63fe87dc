"""Link time beside llvm-bolt on AArch64 and RISC-V, and the branches and instructions saved"""

from .common import Bench, Failed, Program, compared, table
from .measure import cost_of


def run(bench: Bench) -> None:
    programs = [Program(bench, name, arch) for name in bench.workloads for arch in bench.arches if arch != "x86_64"]
    header = ["Workload", "hotlink", "llvm-bolt", "Ratio", "hotlink's output", "llvm-bolt's output"]
    table("Time added to a cross link", header, map(link_time, programs))
    # An emulator's run time says nothing about a processor's.
    header = ["Workload", "Weight optimized", "Executed instructions", "Taken branches"]
    table("Change in the training run, by the profile's counts under qemu", header, map(counts, programs))


def link_time(program: Program) -> list[str]:
    added = program.seconds_added(program.link_command("hotlink", f"profile={program.profile()}"))
    verdict = program.verdict(program.path("hotlink"))
    command = program.bolt_command("bolt", program.profile())
    try:
        seconds = cost_of(command).seconds
    except Failed as failure:
        return [str(program), f"{added:.2f} s", "fails", "", verdict, failure.summary]
    return [str(program), *compared(added, seconds, "s"), verdict, program.verdict(program.path("bolt"))]


def counts(program: Program) -> list[str]:
    report = program.link("hotlink", f"profile={program.profile()}")
    before, after = report["stats"]["before"], report["stats"]["after"]
    changes = (f"{after[key] / before[key] - 1:+.1%}" for key in ("executed_instructions", "taken_branches"))
    return [str(program), f"{report['profile']['optimized_percent']:.2f}%", *changes]
