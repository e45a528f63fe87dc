"""Fails unless OpenSSL, zstd, glibc and libstdc++ verify and run, with many linkers and link options"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .common import PROJECT, WORKLOAD, Bench, Failed, output_of, table

LLD = "/usr/bin/ld.lld-22"
SCRIPT = "SECTIONS { .text.early : { *libzstd.a:*(.text .text.*) } } INSERT BEFORE .text;"
SHUFFLE = [
    "shuffle=1",
    "inline-small-functions",
    "inline-fast-paths",
    "shrink-wrap",
    "plt",
    "tail-duplication",
    "keep-nops=false",
    "simplify-conditional-tail-calls",
]
NATIVE_OPTIONS = [
    "-static-pie",
    "-no-pie -flto",
    "-Wl,-z,norelro,-z,separate-code",
    "-Wl,-z,pack-relative-relocs,-s",
    "-Wl,-T,early.ld",
    "-fsanitize=address,undefined",
    "-fsanitize=thread",
]


def other_linkers() -> list[str]:
    """Debian's, Rust's, and any that LINKERS names."""
    rust = Path(output_of(["rustc", "--print=target-libdir"]).strip()).parent / "bin/gcc-ld/ld.lld"
    debian = [f"/usr/bin/{name}" for name in ("ld.lld-14", "ld.lld-16", "ld.lld-19", "mold", "ld.bfd")]
    return [*debian, *([str(rust)] if rust.exists() else []), *os.environ.get("LINKERS", "").split()]


def cases(arch: str) -> list[tuple[str, str]]:
    everywhere = [(LLD, "-static"), (LLD, "-Wl,--icf=all,--gc-sections,-O2")]
    native = [(LLD, flags) for flags in NATIVE_OPTIONS] + [(linker, "-static") for linker in other_linkers()]
    return everywhere + (native if arch == "x86_64" else [])


def run(bench: Bench) -> None:
    (bench.folder / "early.ld").write_text(SCRIPT)
    verdicts: list[str] = []

    def rows() -> Iterator[list[str]]:
        for arch in bench.arches:
            for linker, flags in cases(arch):
                moved, *outcomes = check(bench, arch, linker, flags.split())
                verdicts.extend(outcomes)
                yield [arch, version_of(linker), f"`{flags}`", moved, *outcomes]

    table("Real libraries", ["Machine", "Linker", "Options", "Moved", "Shuffled", "Instrumented"], rows())
    if set(verdicts) != {"runs"}:
        sys.exit("bench: some of the libraries' links fail")


def version_of(linker: str) -> str:
    return output_of([linker, "--version"]).split("\n")[0].split(" (compatible")[0].split(" (/")[0]


def compiler(bench: Bench, arch: str) -> list[str]:
    native = ["env", "-C", str(bench.folder), "clang++-22"]
    if arch == "x86_64":
        return native
    root = output_of([WORKLOAD, "sysroot", arch]).strip()
    return [*native, f"--target={arch}-linux-gnu", f"--sysroot={root}", f"--gcc-toolchain={root}/usr"]


def check(bench: Bench, arch: str, linker: str, flags: list[str]) -> list[str]:
    compiling = [flag for flag in flags if flag.startswith("-f")]
    main = bench.folder / f"libraries.{arch}{''.join(compiling)}.o"
    if not main.exists():
        output_of([*compiler(bench, arch), "-O2", *compiling, "-c", PROJECT / "workloads/libraries.cpp", "-o", main])
    program, report = bench.folder / "libraries", bench.folder / "libraries.json"
    # Beside -static-pie, clang's -static-libstdc++ turns shared libraries back on.
    archives = [] if "-static-pie" in flags else ["-static-libstdc++"]
    archives += ["-l:libcrypto.a", "-l:libzstd.a", "-l:libz.a"]
    link = [*compiler(bench, arch), str(main), *flags, *archives, f"-o{program}"]
    output_of([*link, f"--ld-path={linker}"])
    expected = output_of([WORKLOAD, "run", arch, program])

    def verdict(*goal: str) -> str:
        flavor = next((f"ld.{name}" for name in ("lld", "mold") if name in Path(linker).name), "ld")
        options = [f"-Wl,--hotlink-{word}" for word in (f"linker={linker}", "verify", f"report={report}", *goal)]
        report.unlink(missing_ok=True)
        try:
            output_of([*link, f"--ld-path={bench.linker_dir}/{flavor}", *options])
            if not report.exists():
                return "declined"
            return "runs" if output_of([WORKLOAD, "run", arch, program]) == expected else "differs"
        except Failed as failure:
            print(failure, file=sys.stderr)
            return "fails"

    instrumented, shuffled = verdict(f"instrument={bench.folder / 'libraries.profile'}"), verdict(*SHUFFLE)
    functions = json.loads(report.read_text())["functions"] if report.exists() else {"moved": 0, "total": 1}
    return [f"{functions['moved'] / functions['total']:.1%}", shuffled, instrumented]
