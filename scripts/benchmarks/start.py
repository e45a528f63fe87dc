"""Memory, page faults and time of a short run, beside the plain link and llvm-bolt, and what the long runs pay"""

import math
import os
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .common import Bench, Failed, Program, table
from .measure import TIME_LIMIT, output_of

LEAST_ROUNDS = 40
# Student's t for a 95% interval from that many rounds. With more, it errs on the safe side.
T_QUANTILE = 2.02
THREE_LINES = "int square(int x) {\n  return x * x;\n}\n"
# clang has the options of its training.
CLANG = "-triple x86_64-linux-gnu -std=c++20 -O2 -fcxx-exceptions -fexceptions -fgnuc-version=4.2.1 -w -emit-obj"
ARGUMENTS = {
    "clang": [*CLANG.split(), "-x", "c++-cpp-output", "-", "-o", "-"],
    "python": ["-c", "pass"],
    "ripgrep": ["-n", "return", "small.c"],
    "sqlite": ["select 1"],
}
FIGURES = {
    "Cold: time, ms": ("cold", "milliseconds"),
    "Cold: read from disk, MiB": ("cold", "read"),
    "Cold: page faults": ("cold", "faults"),
    "Warm: page faults": ("warm", "faults"),
    "Warm: peak resident memory, MiB": ("warm", "resident"),
    "Fresh copy: page faults": ("fresh", "faults"),
    "Fresh copy: peak resident memory, MiB": ("fresh", "resident"),
}


@dataclass
class Start:
    milliseconds: float
    read: float
    faults: float
    resident: float
    printed: bytes


Round = dict[str, Start]


def run(bench: Bench) -> None:
    (bench.folder / "small.c").write_text(THREE_LINES)
    programs = [Program(bench, name, "x86_64") for name in bench.workloads]
    header = ["", "Plain", "llvm-bolt", "hotlink", "Against plain", "Against llvm-bolt"]
    for program in programs:
        table(f"A short run of {program}", header, short_rows(program))
    table("The long runs, against a link that does nothing for the start", ["", "Run time"], map(long_row, programs))


def short_rows(program: Program) -> Iterator[list[str]]:
    # Both tools get the same counts.
    if not program.path("bolt").exists():
        output_of(program.bolt_command("bolt", program.own_profile()))
    program.link("hotlink", f"profile={program.trained_folder()}")
    builds = [program.plain(), program.path("bolt"), program.path("hotlink")]
    rounds: dict[Path, list[Round]] = {build: [] for build in builds}
    deadline = time.monotonic() + program.bench.budget
    while len(rounds[builds[0]]) < LEAST_ROUNDS or time.monotonic() < deadline:
        for build in random.sample(builds, len(builds)):
            rounds[build].append(one_round(program, build))
    if len({start.printed for own in rounds.values() for starts in own for start in starts.values()}) > 1:
        raise Failed([program.name], 0, "the builds print different things")

    for title, (state, figure) in FIGURES.items():
        plain, bolt, ours = ([getattr(starts[state], figure) for starts in rounds[build]] for build in builds)
        medians = [f"{statistics.median(values):.{0 if figure == 'faults' else 1}f}" for values in (plain, bolt, ours)]
        yield [title, *medians, ratio(ours, plain), ratio(ours, bolt)]


def one_round(program: Program, build: Path) -> Round:
    """Linux caches a file that was just written in larger pieces than one that was faulted in, so both are measured."""
    copy = program.path("starting")
    copy.unlink(missing_ok=True)
    shutil.copy(build, copy)
    with copy.open("rb") as file:
        os.fsync(file.fileno())
        fresh = start(program, copy)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold = start(program, copy)
    if not cold.read:
        raise Failed([copy], 0, "the file stays in memory; give --keep a folder on a disk")
    return {"fresh": fresh, "cold": cold, "warm": start(program, copy)}


def start(program: Program, binary: Path) -> Start:
    """GNU time is the parent, because a child of Python would count Python's memory as its own peak."""
    command = [*TIME_LIMIT, "/usr/bin/time", "-f", "%I %F %R %M", str(binary), *ARGUMENTS[program.name]]
    environment = {"PATH": os.defpath, "PYTHONHOME": "/usr", "PYTHONHASHSEED": "0"}
    began = time.monotonic()
    ended = subprocess.run(
        command, input=THREE_LINES.encode(), capture_output=True, cwd=binary.parent, env=environment, check=False
    )
    seconds = time.monotonic() - began
    if ended.returncode:
        raise Failed(command, ended.returncode, ended.stderr.decode(errors="replace"))
    sectors, major, minor, kibibytes = map(int, ended.stderr.split()[-4:])
    return Start(1000 * seconds, sectors / 2048, major + minor, kibibytes / 1024, ended.stdout)


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The geometric mean of the rounds' ratios, with its 95% margin."""
    logarithms = [math.log(one / other) for one, other in zip(ours, theirs)]
    mean = math.exp(statistics.mean(logarithms))
    margin = T_QUANTILE * statistics.stdev(logarithms) / math.sqrt(len(logarithms))
    return f"{mean:.3f} ± {mean * math.sinh(margin):.3f}"


def long_row(program: Program) -> list[str]:
    # An .fdata file has the same counts, and no order of first entries.
    program.link("unordered", f"profile={program.own_profile()}", "reorder-data=false", "pack-relocations=false")
    return [program.name, *program.race(program.path("hotlink"), baseline=program.path("unordered"))]
