"""Helpers that observe this process and its descendants."""

import contextlib
import os
import signal
import time
import traceback
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

ArmName: TypeAlias = Literal["bwrap", "native", "landlock"]
ARMS: list[ArmName] = ["bwrap", "native", "landlock"]
REPOSITORY = Path(__file__).parents[3]
TEST_TIMEOUT = 120


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TEST_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.005)


def list_descriptors() -> dict[str, str]:
    descriptors = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors[name] = os.readlink(f"/proc/self/fd/{name}")
    return descriptors


def list_children() -> set[int]:
    """Includes the children that have not been reaped."""
    children = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(path.parent.name))
    return children


class Sleeper:
    """A command that starts a background process, and then waits for it."""

    def __init__(self) -> None:
        self._duration = f"{2 * TEST_TIMEOUT}.{uuid.uuid4().int}"
        self.argv = ["sh", "-c", f"echo started; setsid sleep {self._duration} & wait"]

    def is_running(self) -> bool:
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if path.read_bytes() == f"sleep\0{self._duration}\0".encode():
                    return True
        return False


def fork_child(function: Callable[[], object]) -> int:
    """Calls `function` in a forked child, which `SIGALRM` kills if it hangs."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(TEST_TIMEOUT)
            function()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return pid


def assert_child_succeeds(pid: int) -> None:
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
