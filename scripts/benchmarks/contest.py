"""Run time on x86-64 beside llvm-bolt with each of its optional passes, each tool with its own profile"""

from .common import Bench, Failed, Program, table
from .measure import output_of

BOLT_EXTRAS = {
    "icf": ["-icf=safe"],
    "plt": ["-plt=all"],
    "promotion": ["-indirect-call-promotion=all", "-jump-tables=move"],
    "inlining": ["-inline-small-functions"],
    "small": ["-simplify-rodata-loads", "-peepholes=all"],
    "frames": ["-frame-opt=hot"],
    "cdsplit": ["-split-strategy=cdsplit"],
}
# On clang it has not finished after ten minutes.
TOO_SLOW = {("clang", "cdsplit")}


def run(bench: Bench) -> None:
    for program in (Program(bench, name, "x86_64") for name in bench.workloads):
        extras = {label: flags for label, flags in BOLT_EXTRAS.items() if (program.name, label) not in TOO_SLOW}
        verdicts = {label: build_with_bolt(program, label, flags) for label, flags in {"layout": [], **extras}.items()}
        together = [flag for label, flags in extras.items() if verdicts[label] == "runs" for flag in flags]
        verdicts["all"] = build_with_bolt(program, "all", together)
        working = [label for label, verdict in verdicts.items() if verdict == "runs"]

        program.link("hotlink", f"profile={program.trained_folder()}")
        *times, ours = program.race(*(program.path(f"bolt-{label}") for label in working), program.path("hotlink"))
        cells = verdicts | dict(zip(working, times))
        rows = [[f"llvm-bolt: {label}", cell] for label, cell in cells.items()]
        table(f"Run time of {program} against the plain link", ["Build", "Ratio"], [*rows, ["hotlink", ours]])


def build_with_bolt(program: Program, label: str, flags: list[str]) -> str:
    output = program.path(f"bolt-{label}")
    try:
        if not output.exists():
            output_of([*program.bolt_command(f"bolt-{label}", program.bolt_profile()), *flags])
    except Failed as failure:
        return failure.summary
    return program.verdict(output)
