"""What each of hotlink's passes is worth on x86-64: the build without it, against the one with all"""

from typing import Any

from .common import Bench, Program, table

CHANGES = [
    "shrink-wrap=false",
    "inline-fast-paths=false",
    "inline-small-functions=false",
    "plt=false",
    "tail-duplication=false",
    "simplify-conditional-tail-calls=false",
    "keep-nops",
    "align-blocks=false",
    "hugify",
]


def run(bench: Bench) -> None:
    for program in (Program(bench, name, "x86_64") for name in bench.workloads):
        profile = f"profile={program.trained_folder()}"
        usual = counts(program.link("hotlink", profile))
        changed = [counts(program.link(f"change-{index}", profile, change)) for index, change in enumerate(CHANGES)]
        builds = [program.path(f"change-{index}") for index in range(len(CHANGES))]
        times = program.race(*builds, baseline=program.path("hotlink"))
        rows = (
            [f"`{change}`", time, *(f"{new / old - 1:+.2%}" for new, old in zip(figures, usual))]
            for change, time, figures in zip(CHANGES, times, changed)
        )
        table(f"Passes on {program}", ["Option", "Run time", "Instructions", "Taken branches and calls"], rows)


def counts(report: Any) -> list[int]:
    after = report["stats"]["after"]
    return [after["executed_instructions"], after["taken_branches"] + after["calls"]]
