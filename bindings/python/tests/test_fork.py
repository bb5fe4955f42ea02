"""A forked child uses what it inherits, and disturbs nothing of its parent's."""

import fcntl
import gc
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pinfold
from pinfold import DEVNULL, PIPE, Policy, Sandbox
from support import (
    ArmName,
    Sleeper,
    assert_child_succeeds,
    fork_child,
    list_children,
    list_descriptors,
    wait_until,
)


def test_children_forked_from_busy_threads_share_the_sandbox_and_the_journal(root: Path) -> None:
    Path(".env").write_text("dummy-secret")
    policy = Policy(write=["."], deny=[".env"])
    sandbox = Sandbox(policy, journal=root / "run.jsonl", journal_sync=False, spares=2)
    guard, is_finished = sandbox.guard(), threading.Event()

    def use_sandbox() -> None:
        assert sandbox.run(["echo"], stdout=PIPE, check=True).stdout == b"\n"
        for _ in range(20):
            guard.write_text("file", "")
            with pytest.raises(pinfold.DeniedError):
                guard.read_text(".env")

    def repeat_until_finished() -> int:
        run_count = 0
        while not is_finished.is_set():
            use_sandbox()
            run_count += 1
        return run_count

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(repeat_until_finished) for _ in range(4)]
        try:
            for _ in range(8):
                for pid in [fork_child(use_sandbox) for _ in range(3)]:
                    assert_child_succeeds(pid)
        finally:
            is_finished.set()
    pinfold.journal.verify(root / "run.jsonl")
    exit_count = sum(
        record["event"] == "exit" for record in pinfold.journal.read(root / "run.jsonl")
    )
    assert exit_count == 24 + sum(future.result() for future in futures)


def test_a_child_leaves_the_spares_to_its_parent() -> None:
    children = list_children()
    sandboxes = [Sandbox(Policy(read=["."]), arm="native", spares=1)]
    with sandboxes[0].Popen("cat", stdin=PIPE) as first:
        wait_until(lambda: len(list_children() - children) == 2)
        (spare_pid,) = list_children() - children - {first.pid}
    del first

    def run_and_drop() -> None:
        with sandboxes.pop().Popen("true") as process:
            assert process.pid != spare_pid
        del process
        assert list_children() == set()

    assert_child_succeeds(fork_child(run_and_drop))
    with sandboxes[0].Popen("true") as second:
        assert second.pid == spare_pid


def test_a_child_cannot_end_its_parents_jail_or_recording(arm: ArmName, root: Path) -> None:
    recordings = [pinfold.CheckpointStore(root / "store").begin()]
    sandboxes = [Sandbox(Policy(write=["."]), arm=arm).with_checkpoint(recordings[0])]
    processes = [
        sandboxes[0].Popen("until [ -e done ]; do sleep 0.01; done; echo >file", shell=True)
    ]

    def use_and_drop() -> None:
        with pytest.raises(ChildProcessError, match="parent"):
            processes.pop().kill()
        with pytest.raises(pinfold.OperationError, match="forked"):
            sandboxes.pop().run("true")
        with pytest.raises(pinfold.OperationError, match="forked"):
            recordings.pop().finish()
        gc.collect()

    assert_child_succeeds(fork_child(use_and_drop))
    Path("done").touch()
    assert processes[0].wait() == 0
    assert [change.path for change in recordings[0].finish().diff()] == [f"{root}/ws/file"]


def test_a_child_keeps_neither_the_jail_nor_the_port_of_a_dead_parent(arm: ArmName) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    sleeper, (reader, writer) = Sleeper(), os.pipe()

    def start_fork_and_die() -> None:
        os.close(writer)
        process = Sandbox(Policy(read=["."], publish=[port]), arm=arm).Popen(
            sleeper.argv, stdout=DEVNULL
        )
        wait_until(sleeper.is_running)
        fork_child(lambda: os.read(reader, 1))
        assert process.poll() is None
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert os.waitpid(fork_child(start_fork_and_die), 0)[1] == signal.SIGKILL
        wait_until(lambda: not sleeper.is_running())
        socket.create_server(("127.0.0.1", port)).close()
    finally:
        os.close(reader)
        os.close(writer)


def test_a_child_forked_during_a_dispatch_holds_no_pipe_open(root: Path) -> None:
    sandbox = Sandbox(Policy(read=["."]), journal=root / "run.jsonl")
    reader, writer = os.pipe()

    def count_pipes() -> int:
        return sum(target.startswith("pipe:") for target in list_descriptors().values())

    def communicate() -> bytes:
        return sandbox.Popen("cat", stdin=PIPE, stdout=PIPE).communicate(b"a")[0]

    gc.collect()
    pipe_count = count_pipes()
    with open(root / "run.jsonl") as journal_file, ThreadPoolExecutor(1) as executor:
        # The lock suspends the dispatch.
        fcntl.flock(journal_file, fcntl.LOCK_EX)
        future = executor.submit(communicate)
        wait_until(lambda: count_pipes() >= pipe_count + 4)
        pid = fork_child(lambda: os.read(reader, 1))
        fcntl.flock(journal_file, fcntl.LOCK_UN)
        assert future.result() == b"a"
    os.write(writer, b"x")
    assert_child_succeeds(pid)
    os.close(reader)
    os.close(writer)
