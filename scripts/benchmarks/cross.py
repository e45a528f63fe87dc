"""Link time beside llvm-bolt on AArch64 and RISC-V, and the branches and instructions saved"""

import re

from .common import Bench, Failed, Program, compared, table, weight_optimized
from .measure import cost_of


def run(bench: Bench) -> None:
    programs = [Program(bench, name, arch) for name in bench.workloads for arch in bench.arches if arch != "x86_64"]
    header = ["Workload", "hotlink", "llvm-bolt", "Ratio", "hotlink's output", "llvm-bolt's output"]
    table("Time added to a cross link", header, map(link_time, programs))
    # An emulator's run time says nothing about a processor's.
    header = ["Workload", "Weight optimized", "Instructions", "llvm-bolt's", "Taken branches", "llvm-bolt's"]
    table("Change in the training run, by each tool's account of one profile", header, map(counts, programs))


def link_time(program: Program) -> list[str]:
    added = program.seconds_added(program.link_command("hotlink", f"profile={program.profile()}"))
    verdict = program.verdict(program.path("hotlink"))
    command = [*program.bolt_command("bolt", program.profile()), "-dyno-stats"]
    try:
        seconds = cost_of(command, output=program.path("bolt.log")).seconds
    except Failed as failure:
        return [str(program), f"{added:.2f} s", "fails", "", verdict, failure.summary]
    return [str(program), *compared(added, seconds, "s"), verdict, program.verdict(program.path("bolt"))]


def counts(program: Program) -> list[str]:
    report = program.link("hotlink", f"profile={program.profile()}")
    before, after = report["stats"]["before"], report["stats"]["after"]
    log, cells = program.path("bolt.log").read_text(), []
    for ours, theirs in [("executed_instructions", "executed instructions"), ("taken_branches", "taken branches")]:
        counts = [int(count) for count in re.findall(rf"^ *(\d+) : {theirs}\b", log, re.MULTILINE)]
        # llvm-bolt's totals leave out the functions that it skips, so both changes are set against the whole run.
        change = f"{(counts[1] - counts[0]) / before[ours]:+.1%}" if counts[1:] else ""
        cells += [f"{after[ours] / before[ours] - 1:+.1%}", change]
    return [str(program), weight_optimized(report), *cells]
