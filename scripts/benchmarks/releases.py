"""Two published releases of a program, linked with -q and kept in the workloads' cache."""

import os
from pathlib import Path

from .common import PROJECT, WORKLOAD
from .measure import output_of

CACHE = Path(os.environ.get("WORKLOAD_CACHE", Path.home() / ".cache/hotlink-workloads")) / "releases"
CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
# The crate libsqlite3-sys carries SQLite's source.
SQLITE_CRATES = {"3.45.0": "0.28.0", "3.46.0": "0.30.1"}
OLD_RIPGREP = "14.0.3"
LINK_FLAGS = ["-fuse-ld=lld", "-Wl,-q"]


def sqlite(version: str) -> Path:
    binary = CACHE / f"sqlite-{version}"
    if not binary.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        crate = SQLITE_CRATES[version]
        output_of(["env", "-C", CACHE, "cargo", "info", f"libsqlite3-sys@{crate}"])
        source = next(CARGO_HOME.glob(f"registry/src/*/libsqlite3-sys-{crate}/sqlite3"))
        inputs = [PROJECT / "workloads/sqlite.c", source / "sqlite3.c"]
        output_of(["clang-22", "-O2", f"-I{source}", *inputs, "-lm", *LINK_FLAGS, "-o", binary])
    return binary


def old_ripgrep() -> Path:
    root = CACHE / f"ripgrep-{OLD_RIPGREP}"
    if not (root / "bin/rg").exists():
        flags = " ".join(["-Clinker=clang-22", *(f"-Clink-arg={flag}" for flag in LINK_FLAGS)])
        settings = [f"RUSTC={output_of([WORKLOAD, 'rustc']).strip()}", f"RUSTFLAGS={flags}"]
        install = ["cargo", "install", "--locked", f"--root={root}", f"ripgrep@{OLD_RIPGREP}"]
        output_of(["env", *settings, "CARGO_PROFILE_RELEASE_DEBUG=false", *install])
    return root / "bin/rg"
