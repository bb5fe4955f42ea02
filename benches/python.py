"""The driver of the Python package: see src/driver.rs. The peers are in `argv[1]`."""

import collections
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import pinfold

READ_COUNT = 1000


@functools.cache
def get_sandbox(mode: Any) -> pinfold.Sandbox:
    policy = pinfold.Policy(write=["."])
    if mode == "spares":
        return pinfold.Sandbox(policy, arm="native", spares=2)
    return pinfold.Sandbox(policy, arm=mode)


@functools.cache
def get_peer_call(name: str) -> Callable[[], int]:
    """Returns a function that runs /bin/true with no network, and returns its exit code."""
    # The peers have no baseline, so they receive pinfold's grants.
    grants = get_sandbox("native").check()["grants"]
    readable = [grant["path"] for grant in grants if grant["access"] == "read"]
    writable = [grant["path"] for grant in grants if grant["access"] != "read"]
    if name == "sandlock":
        sandlock = importlib.import_module("sandlock")
        sandbox = sandlock.Sandbox(fs_readable=readable, fs_writable=writable)
        return lambda: int(sandbox.run(["/bin/true"]).exit_code)
    nono = importlib.import_module("nono_py")
    capabilities = nono.CapabilitySet()
    for paths, mode in ((readable, nono.AccessMode.READ), (writable, nono.AccessMode.READ_WRITE)):
        for path in paths:
            allow = capabilities.allow_path if os.path.isdir(path) else capabilities.allow_file
            allow(path, mode)
    capabilities.block_network()
    return lambda: int(nono.sandboxed_exec(capabilities, ["/bin/true"]).exit_code)


def time_dispatch(dispatch: Callable[[], int]) -> float:
    start_time = time.perf_counter()
    exit_code = dispatch()
    seconds = time.perf_counter() - start_time
    if exit_code != 0:
        raise RuntimeError(f"/bin/true exited with {exit_code}")
    return seconds


def time_reads(read_text: Callable[[str], str], path: str) -> float:
    start_time = time.perf_counter()
    for _ in range(READ_COUNT):
        read_text(path)
    return (time.perf_counter() - start_time) / READ_COUNT


def read_plain_text(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()


def run_script(sandbox: pinfold.Sandbox) -> None:
    sandbox.run(["sh", "work.sh"], stdin=pinfold.DEVNULL, stdout=pinfold.DEVNULL, check=True)


def perform_operation(operation: str) -> None:
    if operation == "read-journal":
        collections.deque(pinfold.journal.read("../journal"), maxlen=0)
        return
    sandbox = pinfold.Sandbox(pinfold.Policy.from_file("../policy.toml"))
    if operation == "check":
        sandbox.check()
    elif operation == "roll-back":
        with pinfold.CheckpointStore().begin() as recording:
            run_script(sandbox.with_checkpoint(recording))
        recording.finish().rollback()
    else:
        run_script(sandbox)


def handle_request(request: str, argument: str) -> float:
    if request == "perform":
        start_time = time.perf_counter()
        perform_operation(argument)
        return time.perf_counter() - start_time
    if request == "dispatch":
        sandbox = get_sandbox(argument)
        return time_dispatch(
            lambda: (
                sandbox.run(["/bin/true"], stdin=pinfold.DEVNULL, capture_output=True).returncode
            )
        )
    if request == "peer":
        return time_dispatch(get_peer_call(argument))
    if request == "plain-read":
        return time_reads(read_plain_text, argument)
    return time_reads(get_sandbox("auto").guard().read_text, argument)


def main() -> None:
    sys.path.append(sys.argv[1])
    for line in sys.stdin:
        try:
            print(handle_request(*line.split()), flush=True)
        except Exception as error:
            print(repr(error), flush=True)


if __name__ == "__main__":
    main()
