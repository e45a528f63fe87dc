"""Link time beside llvm-bolt on AArch64 and RISC-V, and the branches saved"""

import re

from .common import Bench, Failed, Program, compared, table, weight_optimized
from .measure import cost_of


def run(bench: Bench) -> None:
    programs = [Program(bench, name, arch) for name in bench.workloads for arch in bench.arches if arch != "x86_64"]
    header = ["Workload", "hotlink", "llvm-bolt", "Ratio", "hotlink's output", "llvm-bolt's output"]
    table("Time added to a cross link", header, map(link_time, programs))
    # An emulator's run time says nothing about a processor's.
    header = ["Workload", "Weight optimized", "Taken branches", "llvm-bolt's"]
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
    before, after = (report["stats"][time]["taken_branches"] for time in ["before", "after"])
    log = program.path("bolt.log").read_text()
    theirs = [int(count) for count in re.findall(r"^ *(\d+) : taken branches\b", log, re.MULTILINE)]
    # llvm-bolt's totals leave out the functions that it skips, so both changes are set against the whole run.
    change = f"{(theirs[1] - theirs[0]) / before:+.1%}" if theirs[1:] else ""
    return [str(program), weight_optimized(report), f"{after / before - 1:+.1%}", change]
