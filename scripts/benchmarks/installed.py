"""Debian's own cc1plus, and its clang through libLLVM and libclang-cpp, beside llvm-bolt (12 GB)"""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .common import BOLT_PASSES, LLVM_BOLT, PROJECT, Bench, Failed, growth, table, weight_optimized
from .measure import Command, output_of
from .production import perf2bolt_command, sample

TRAINING, MEASURING = (PROJECT / f"workloads/{name}.cpp" for name in ("train", "measure"))
FLAGS = ["-std=c++20", "-O2", "-w", "-S", "-o", "-"]


@dataclass
class Compiler:
    bench: Bench
    name: str
    files: list[Path]
    # A shell line that starts the compiler with the files in $folder.
    start: str

    def version(self, label: str, make: Callable[[Path, Path], object]) -> Path:
        """Has `make` write each file, and returns a script that runs the compiler with them."""
        folder, made = self.bench.folder / f"installed-{self.name}-{label}", self.bench.folder / "installed-file"
        folder.mkdir(exist_ok=True)
        for file in self.files:
            make(file, made)
            # How a file was written decides the size of its pages in the cache, so all are written alike.
            (folder / file.name).unlink(missing_ok=True)
            shutil.copyfile(made, folder / file.name)
            (folder / file.name).chmod(0o755)
            made.unlink()
        script = folder / "compile"
        script.write_text(f'#!/bin/sh\nfolder={shlex.quote(str(folder))}\n{self.start} "$@"\n')
        script.chmod(0o755)
        return script

    def time_against(self, plain: Path, other: Path) -> str:
        return self.bench.race(plain, other, compile_command(Path("{}"), MEASURING))

    def growth(self, version: Path) -> str:
        return ", ".join(growth(file, version.with_name(file.name)) for file in self.files)


def compile_command(script: Path, source: Path) -> Command:
    return [script, *FLAGS, source]


def run(bench: Bench) -> None:
    """COMPILERS names the ones to measure."""
    cc1plus = Path(output_of(["g++", "-print-prog-name=cc1plus"]).strip())
    loaded = [line.split() for line in output_of(["ldd", "/usr/bin/clang++-22"]).splitlines()]
    libraries = [Path(words[2]) for words in loaded if words[0].startswith(("libLLVM", "libclang-cpp"))]
    compilers = [
        Compiler(bench, "gcc", [cc1plus], 'exec g++ -B"$folder"'),
        Compiler(bench, "clang", libraries, 'LD_LIBRARY_PATH="$folder" exec clang++-22'),
    ]
    header = ["Files", "Tool", "Run time against Debian's", "Weight optimized", "File growth"]
    chosen = [it for it in compilers if it.name in os.environ.get("COMPILERS", it.name).split()]
    table("Installed compilers", header, (row for compiler in chosen for row in rows(compiler)))


def rows(compiler: Compiler) -> Iterator[list[str]]:
    names, plain = ", ".join(file.name for file in compiler.files), compiler.version("debian", shutil.copyfile)
    ours, weights = by_hotlink(compiler)
    yield [names, "hotlink", compiler.time_against(plain, ours), ", ".join(weights), compiler.growth(ours)]
    try:
        theirs = by_bolt(compiler, plain)
        yield [names, "llvm-bolt", compiler.time_against(plain, theirs), "", compiler.growth(theirs)]
    except Failed as failure:
        yield [names, "llvm-bolt", failure.summary, "", ""]


def by_hotlink(compiler: Compiler) -> tuple[Path, list[str]]:
    bench, weights = compiler.bench, []
    counts = bench.folder / f"installed-{compiler.name}.profile"
    if not counts.exists():
        counting = compiler.version("counting", lambda file, made: bench.rewrite(file, made, f"--instrument={counts}"))
        output_of(compile_command(counting, TRAINING))

    def optimize(file: Path, made: Path) -> None:
        weights.append(weight_optimized(bench.rewrite(file, made, f"--profile={counts}", "--verify")))

    return compiler.version("hotlink", optimize), weights


def by_bolt(compiler: Compiler, plain: Path) -> Path:
    """llvm-bolt cannot instrument a file without relocations, so it gets timer samples."""
    recording = sample(compile_command(plain, TRAINING), plain.with_name("perf.data"))

    def optimize(file: Path, made: Path) -> None:
        sampled, fdata = plain.with_name(file.name), plain.with_name(f"{file.name}.fdata")
        if not fdata.exists():
            output_of([*perf2bolt_command(sampled, recording, fdata), "--allow-stripped"])
        passes = [flag for flag in BOLT_PASSES if not flag.startswith("-reorder-functions")]
        output_of([LLVM_BOLT, sampled, "-o", made, f"-data={fdata}", "--allow-stripped", *passes])

    return compiler.version("by-bolt", optimize)
