"""Run time with profiles from timer samples, beside exact counts and llvm-bolt (12 GB for clang)"""

from collections.abc import Iterator

from .common import Bench, Program
from .measure import output_of
from .production import Contest, by_bolt, by_hotlink, perf2bolt_command, record


def run(bench: Bench) -> None:
    for contest in contests(bench):
        contest.by_time()


def contests(bench: Bench) -> Iterator[Contest]:
    for program in (Program(bench, name, "x86_64") for name in bench.workloads):
        plain = program.with_relocations()
        recording, fdata = record(program, plain), program.path("samples.fdata")
        if not fdata.exists():
            output_of(perf2bolt_command(plain, recording, fdata))
        first = by_hotlink(program, "first-round", plain, recording, "--bat")
        builds = {
            "Exact counts": by_hotlink(program, "counted", plain, program.profile()),
            "Samples": by_hotlink(program, "sampled", plain, recording),
            "Samples, with `bat`": first,
            "Samples of that build, with `bat`": by_hotlink(program, "second-round", plain, record(program, first), "--bat"),
            "Samples, by perf2bolt and llvm-bolt": by_bolt(program, "bolt-sampled", plain, fdata),
        }
        yield Contest(f"Sampling {program}", program, plain, builds)
