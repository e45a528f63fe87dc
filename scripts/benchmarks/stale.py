"""Run time of SQLite and ripgrep with the profile of an older release, beside llvm-bolt"""

from collections.abc import Iterator
from pathlib import Path

from . import releases
from .common import LLVM_BOLT, Bench, Program
from .measure import output_of
from .production import Contest, by_bolt, by_hotlink


def run(bench: Bench) -> None:
    for contest in contests(bench):
        contest.by_time()


def contests(bench: Bench) -> Iterator[Contest]:
    if "sqlite" in bench.workloads:
        old, new = releases.SQLITE_CRATES
        program = Program(bench, "sqlite", "x86_64")
        yield contest(f"SQLite {old} to {new}", program, releases.sqlite(old), releases.sqlite(new))
    if "ripgrep" in bench.workloads:
        program = Program(bench, "ripgrep", "x86_64")
        yield contest(f"ripgrep {releases.OLD_RIPGREP} to 14.1.1", program, releases.old_ripgrep(), program.with_relocations())


def contest(title: str, program: Program, old: Path, new: Path) -> Contest:
    """Both tools get the same counts, each with its own block hashes."""
    fdata, yaml, hlprof = count(program, "old", old), program.path("old.yaml"), program.path("old.hlprof")
    output_of([LLVM_BOLT, old, f"-data={fdata}", f"-w={yaml}", "-o", "/dev/null"])
    output_of([program.bench.hotlink, "profile", "convert", fdata, "--binary", old, "-o", hlprof])
    fresh = count(program, "new", new)
    builds = {
        "Fresh profile": by_hotlink(program, "fresh", new, fresh),
        "Old .hlprof": by_hotlink(program, "stale", new, hlprof),
        "Old .fdata, which has no hashes": by_hotlink(program, "stale-fdata", new, fdata),
        "Fresh profile, by llvm-bolt": by_bolt(program, "bolt-fresh", new, fresh),
        "Old YAML, by llvm-bolt": by_bolt(program, "bolt-stale", new, yaml, "-infer-stale-profile"),
    }
    return Contest(title, program, new, builds)


def count(program: Program, label: str, binary: Path) -> Path:
    fdata, counting = program.path(f"{label}.fdata"), program.path(f"{label}.counting")
    if not fdata.exists():
        output_of([LLVM_BOLT, binary, "-instrument", f"-instrumentation-file={fdata}", "-o", counting])
        output_of(program.run_command("train", counting))
    return fdata
