"""Time and memory of a command."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
TIME_LIMIT = ["timeout", "--foreground", "3600"]


class Failed(Exception):
    """A command failed."""

    def __init__(self, command: Command, status: int, messages: str) -> None:
        super().__init__(f"{' '.join(map(str, command))}: status {status}\n{messages[-2000:]}")
        self.status, self.messages = status, messages
        lines = messages.strip().splitlines()
        telling = [line for line in lines if any(word in line for word in ("ERROR", "error", "Assertion"))]
        self.summary = (telling or [f"status {status}"])[0][:100]


@dataclass
class Cost:
    seconds: float
    peak_bytes: int
    cpu_seconds: float


def output_of(command: Command) -> str:
    ended = subprocess.run([*TIME_LIMIT, *command], capture_output=True, text=True, errors="replace", check=False)
    if ended.returncode:
        raise Failed(command, ended.returncode, ended.stderr)
    return ended.stdout


def cost_of(command: Command, *, whole_tree: bool = False, output: Path = Path(os.devnull)) -> Cost:
    """The peak is that of the largest process, or with `whole_tree` that of all of them together.

    Watching the tree takes CPU time, so take the seconds from another run.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as messages, output.open("w") as printed:
        start, peak = time.monotonic(), 0
        child = subprocess.Popen([*TIME_LIMIT, *command], stdout=printed, stderr=messages)
        while not (ended := os.wait4(child.pid, os.WNOHANG if whole_tree else 0))[0]:
            peak = max(peak, resident_bytes(child.pid))
            time.sleep(0.005)
        seconds = time.monotonic() - start
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        if child.returncode:
            messages.seek(0)
            raise Failed(command, child.returncode, messages.read())
    return Cost(seconds, max(peak, ended[2].ru_maxrss * 1024), ended[2].ru_utime + ended[2].ru_stime)


def resident_bytes(root: int) -> int:
    """The pages of every process under `root`, and each memfd that they hold, once and whole."""
    pages, memfds = 0, {}
    for process in process_tree(root):
        with contextlib.suppress(OSError):  # It may have ended meanwhile.
            for line in (process / "status").read_text().splitlines():
                if line.startswith(("RssAnon:", "RssFile:")):
                    pages += int(line.split()[1]) * 1024
            for descriptor in (process / "fd").iterdir():
                if os.readlink(descriptor).startswith("/memfd:"):
                    memfds[descriptor.stat().st_ino] = descriptor.stat().st_blocks * 512
            # A memfd also lives on through a mapping, after it is closed.
            for line in (process / "maps").read_text().splitlines():
                if "/memfd:" in line:
                    addresses, _, _, _, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    memfds.setdefault(int(inode), end - start)
    return pages + sum(memfds.values())


def process_tree(root: int) -> Iterator[Path]:
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
    tree = [root]
    for parent in tree:
        tree.extend(child for child, its_parent in parents.items() if its_parent == parent)
        yield Path(f"/proc/{parent}")
