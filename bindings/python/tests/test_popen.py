"""`Sandbox.Popen` and `Sandbox.wrap`."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import DEVNULL, PIPE, CheckpointStore, Policy, Sandbox
from support import ArmName, Sleeper, list_children, wait_until


def test_a_dialogue_keeps_buffered_output(sandbox: Sandbox) -> None:
    script = 'read line; printf "%s\\nsecond\\n" "$line"; cat; echo err >&2'
    with sandbox.Popen(
        script, shell=True, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, bufsize=1
    ) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write("first\n")
        assert process.stdout.readline() == "first\n"
        assert process.poll() is None
        text = "x" * (1 << 20)
        assert process.communicate(text) == (f"second\n{text}", "err\n")
    assert process.returncode == 0


def test_a_pipeline_connects_two_jails(sandbox: Sandbox) -> None:
    with sandbox.Popen(["seq", "100000"], stdout=PIPE) as source:
        assert sandbox.run(["wc", "-l"], stdin=source.stdout, stdout=PIPE).stdout == b"100000\n"
        assert source.stdout is not None
        source.stdout.close()
        assert not any(source.communicate())


def test_communicate_continues_after_its_timeout(sandbox: Sandbox) -> None:
    script = "cat; until [ -e done ]; do sleep 0.01; done; echo b"
    with sandbox.Popen(script, shell=True, stdin=PIPE, stdout=PIPE) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.communicate(b"a", timeout=0.05)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0)
        Path("done").touch()
        assert process.communicate()[0] == b"ab\n"


def test_one_thread_kills_the_jail_while_others_wait(arm: ArmName) -> None:
    sleeper = Sleeper()
    with (
        Sandbox(Policy(read=["."]), arm=arm).Popen(sleeper.argv, stdout=DEVNULL) as process,
        ThreadPoolExecutor(3) as executor,
    ):
        waits = [executor.submit(process.wait) for _ in range(3)]
        wait_until(sleeper.is_running)
        process.kill()
        assert [wait.result() for wait in waits] == [-signal.SIGKILL] * 3
    assert not sleeper.is_running()
    process.terminate()


def test_terminate_signals_the_command(sandbox: Sandbox) -> None:
    with sandbox.Popen(["sleep", "240"]) as process:
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_timeout_option_kills_the_jail(sandbox: Sandbox) -> None:
    with sandbox.Popen(["sleep", "240"], timeout=0.05) as process:
        assert (process.wait(), process.kill_cause) == (-signal.SIGKILL, "timeout")


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, RuntimeError])
def test_an_exception_in_the_with_block_ends_the_jail(
    sandbox: Sandbox, error_class: type[BaseException]
) -> None:
    sleeper = Sleeper()
    process = sandbox.Popen(sleeper.argv, stdout=PIPE)
    wait_until(sleeper.is_running)
    with pytest.raises(error_class), process:
        raise error_class
    assert not sleeper.is_running()


def test_a_command_outlives_its_handle_and_is_reaped(sandbox: Sandbox) -> None:
    children = list_children()
    stdout = sandbox.Popen("sleep 0.1; echo complete", shell=True, stdout=PIPE).stdout
    assert stdout is not None
    with stdout:
        assert stdout.read() == b"complete\n"
    wait_until(lambda: list_children() <= children)


def test_a_wrapped_command_is_checked_when_it_is_spawned(root: Path) -> None:
    Path("data").mkdir()
    wrapped = Sandbox(Policy(read=["data"])).wrap(
        "echo $TOKEN; exit 125",
        shell=True,
        extra_env={"TOKEN": "dummy"},
        status_file=root / "status",
    )
    assert "dummy" not in repr(wrapped)

    result = subprocess.run(wrapped.argv, env=wrapped.env, capture_output=True)
    status = wrapped.parse_status((root / "status").read_bytes())
    assert (result.returncode, result.stdout, status["outcome"]) == (125, b"dummy\n", "exited")

    Path("data").rmdir()
    Path("data").symlink_to("../outside")
    result = subprocess.run(wrapped.argv, env=wrapped.env, capture_output=True)
    status = wrapped.parse_status((root / "status").read_bytes())
    assert (result.returncode, result.stdout, status["outcome"]) == (125, b"", "refused")
    assert "Policy(read=" in str(status["error"])


def test_a_wrapped_command_takes_a_directory_descriptors_and_a_store(
    sandbox: Sandbox, root: Path
) -> None:
    Path("sub").mkdir()
    store = CheckpointStore(root / "store")
    with open(root / "outside/secret") as source:
        fds = [source.fileno()]
        wrapped = sandbox.wrap(
            ["bash", "-c", f"cat <&{fds[0]} >copy"], pass_fds=fds, checkpoint=store
        )
        subprocess.run(wrapped.argv, env=wrapped.env, cwd="sub", pass_fds=fds, check=True)
    assert Path("sub/copy").read_text() == "dummy-secret"
    assert [change.path for change in store.list()[0].diff()] == [f"{root}/ws/sub/copy"]
    assert subprocess.check_output(sandbox.wrap("pwd", cwd="/usr").argv, cwd="sub") == b"/usr\n"
