"""Fails unless every ELF file of many Debian packages can be shuffled with all passes, verifies, and still does its job"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .common import PROJECT, WORKLOAD, Bench, Failed, output_of, table

CHECKS = PROJECT / "workloads/sweep.txt"
INPUT = PROJECT / "workloads/measure.cpp"
PASSES = ["--inline-small-functions", "--inline-fast-paths", "--shrink-wrap", "--plt", "--tail-duplication"]
ENTER = 'for name in dev proc; do mount --rbind "/$name" "$0/$name"; done; exec unshare --root="$0" --wd=/tmp "$@"'
ENVIRONMENT = {"PATH": "/usr/bin:/usr/sbin", "HOME": "/tmp", "TZ": "UTC", "PYTHONDONTWRITEBYTECODE": "1"}


@dataclass
class Check:
    packages: list[str]
    command: list[str]


@dataclass
class Tally:
    files: int = 0
    functions: int = 0
    moved: int = 0
    refusals: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def run(bench: Bench) -> None:
    """PACKAGES narrows the sweep to the checks of those."""
    tallies: dict[str, Tally] = {}

    def rows() -> Iterator[list[str]]:
        for arch in bench.arches:
            checks = list(read_checks(arch))
            packages = sorted({package for check in checks for package in check.packages})
            tally = tallies[arch] = sweep(bench, arch, packages, checks)
            counts = [len(packages), tally.files, len(tally.refusals), len(checks), len(tally.faults)]
            yield [arch, *map(str, counts), f"{tally.moved / max(1, tally.functions):.2%} of {tally.functions:,}"]

    header = ["Machine", "Packages named", "ELF files", "Refused", "Checks", "Faults", "Functions moved"]
    table("Debian 13, shuffled", header, rows())
    for arch, tally in tallies.items():
        for kind, lines in [("refused", tally.refusals), ("FAULT", tally.faults)]:
            print("".join(f"\n- {arch}, {kind}: {line}" for line in lines), end="")
    print()
    if any(tally.faults or not tally.moved for tally in tallies.values()):
        sys.exit("bench: the sweep fails")


def read_checks(arch: str) -> Iterator[Check]:
    wanted = set(os.environ.get("PACKAGES", "").split())
    for line in CHECKS.read_text().splitlines():
        if line.strip() and not line.startswith("#") and (arch == "x86_64" or line.startswith("*")):
            packages, _, command = line.lstrip("* ").partition(":")
            if not wanted or wanted & set(packages.split()):
                yield Check(packages.split(), shlex.split(command))


def sweep(bench: Bench, arch: str, packages: list[str], checks: list[Check]) -> Tally:
    plain, tree, tally = bench.folder / f"sweep-{arch}.plain", bench.folder / f"sweep-{arch}", Tally()
    for folder in (plain, tree):
        shutil.rmtree(folder, ignore_errors=True)
    output_of([WORKLOAD, "tree", arch, plain, *packages])
    shutil.copytree(plain, tree, symlinks=True)

    # Both run at one path, which some programs print.
    expected = [outcome(arch, tree, check) for check in checks]
    for file in filter(is_program_or_library, sorted(plain.rglob("*"))):
        shuffle(bench, file.relative_to(plain), plain, tree, tally)
    for check, before in zip(checks, expected, strict=True):
        after = outcome(arch, tree, check)
        if before.returncode:
            tally.faults.append(f"`{shlex.join(check.command)}` fails as Debian ships it: {before.stderr[-300:]!r}")
        elif after.returncode or after.stdout != before.stdout:
            tally.faults.append(f"`{shlex.join(check.command)}` differs, with status {after.returncode}: {after.stderr[-300:]!r}")
    return tally


def is_program_or_library(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(18)
    return header[:4] == b"\x7fELF" and header[16:] in (b"\2\0", b"\3\0")


def shuffle(bench: Bench, name: Path, plain: Path, tree: Path, tally: Tally) -> None:
    tally.files += 1
    try:
        functions = bench.rewrite(plain / name, tree / name, "--shuffle=1", *PASSES)["functions"]
    except Failed as failure:
        is_refusal = failure.status == 1 and "internal error" not in failure.messages
        (tally.refusals if is_refusal else tally.faults).append(f"{name}: {failure.messages.strip()[-300:]}")
        return
    tally.functions += functions["total"]
    tally.moved += functions["moved"]
    try:
        output_of([bench.hotlink, "verify", plain / name, tree / name])
    except Failed as failure:
        tally.faults.append(f"{name} does not verify: {failure.messages.strip()[-300:]}")


def outcome(arch: str, tree: Path, check: Check) -> "subprocess.CompletedProcess[bytes]":
    """Runs a check with the tree's own loader and libraries, in an empty folder and with no network."""
    shutil.rmtree(tree / "tmp")
    (tree / "tmp").mkdir()
    program, *arguments = check.command
    enter = ["sh", "-ec", ENTER, str(tree), program]
    if arch != "x86_64":
        # Emulated pointer authentication is very slow.
        processor = ["-cpu", "cortex-a72"] if arch == "aarch64" else []
        enter = [f"qemu-{arch}", *processor, "-L", str(tree), str(tree / "usr/bin" / program)]
    command = ["timeout", "900", "unshare", "--map-root-user", "--mount", "--net", *enter, *arguments]
    with INPUT.open() as text:
        return subprocess.run(command, stdin=text, cwd=tree / "tmp", env=ENVIRONMENT, capture_output=True, check=False)
