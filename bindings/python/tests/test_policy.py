"""Policies, errors, warnings and diagnostics."""

import os
import pickle
import socket
import threading
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pytest

import pinfold
from pinfold import DEVNULL, PIPE, Policy, Sandbox
from support import ARMS, ArmName


def test_a_pickled_policy_keeps_its_layers_anchors_and_file(root: Path) -> None:
    directory = root / "ws" / os.fsdecode(b"\xff")
    directory.mkdir()
    (root / "policy.toml").write_text('write = [".."]\n')
    outer = Policy.from_file(root / "policy.toml")
    policy = Policy(write=[b".", root], deny=["~/.ssh"], cwd=root / "ws").within(outer)
    restored = pickle.loads(pickle.dumps(policy))
    assert restored == policy != outer
    assert hash(restored) == hash(policy)
    os.chdir("/")
    guard = Sandbox(restored).guard()
    guard.write_text(b"\xff/file", "a")
    assert guard.listdir() == [directory.name]
    assert guard.is_granted("write", root / "other.toml")
    assert not guard.is_granted("write", root / "policy.toml")
    with pytest.raises(TypeError, match="pickle its Policy"):
        pickle.dumps(Sandbox(policy))


def test_keywords_are_the_keys_of_a_policy_file() -> None:
    policy = Policy(read=("a",), deny_write={"a/b"}, except_=[Path("a/b/c")])
    text = 'read = ["a"]\ndeny-write = ["a/b"]\nexcept = ["a/b/c"]'
    assert policy.to_toml() == Policy.from_toml(text).to_toml()
    merged = Policy(read=["a"]).merge(Policy(env=["B", "C=dummy"])).within(Policy(net="on"))
    assert repr(merged) == "Policy(read=['a'], env=['B', 'C=...']).within(Policy(net='on'))"


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"deny_writes": ["a"]}, "deny_write"),
        ({"net": "maybe"}, "maybe"),
        ({"net": "on", "allow_host": ["a.test"]}, "net"),
        ({"read": [b"\xff"]}, "Unicode"),
        ({"env": MappingProxyType({"HOME": "/"})}, "env"),
        ({"read": [1]}, "read"),
        ({"deny": [None]}, "deny"),
        ({"allow_host": ["https://a.test/"]}, "a.test"),
    ],
)
def test_an_invalid_policy_names_the_cause(keys: dict[str, Any], text: str) -> None:
    with pytest.raises(pinfold.PolicyError, match=text):
        Sandbox(Policy(**keys))


def test_a_list_that_contains_itself_is_refused() -> None:
    paths: list[Any] = []
    paths.append(paths)
    with pytest.raises(ValueError, match="nested"):
        Policy(read=paths)


def test_a_refusal_has_fields_and_hints_and_pickles(root: Path) -> None:
    sandbox = Sandbox(Policy(read=["data"]))
    Path("data").symlink_to("../outside")
    with pytest.raises(pinfold.RefusedError) as raised:
        sandbox.run("true")
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.kind, error.access) == ("refused", "read")
        assert (error.path, error.resolved) == (f"{root}/ws/data", f"{root}/outside")
        assert error.hints[0].endswith(f'Policy(read=["{root}/outside"])')
        assert error.hints[0] in str(error)


def test_a_host_error_names_the_remedy() -> None:
    with pytest.raises(pinfold.HostError, match=r'Sandbox\(arm="native"\)'):
        Sandbox(Policy(read=["."]), arm="bwrap", bwrap="/absent").run("true")


def test_a_panic_is_an_exception(sandbox: Sandbox) -> None:
    with pytest.raises(pinfold.InternalError, match="the message"):
        vars(pinfold._native)["trigger_panic"]("the message")
    sandbox.run("true", check=True)


def test_a_warning_is_reported_at_the_callers_line() -> None:
    sandbox = Sandbox(Policy())
    with pytest.warns(pinfold.SandboxWarning, match="working directory") as caught:
        sandbox.run("true", check=True)
    assert caught[0].filename == __file__


def test_the_diagnostics_have_the_declared_keys(sandbox: Sandbox, root: Path) -> None:
    report, diagnosis = sandbox.check(), pinfold.doctor()
    assert report.keys() >= pinfold.Report.__required_keys__
    assert diagnosis.keys() >= pinfold.Diagnosis.__required_keys__
    assert report["anchors"]["cwd"] == f"{root}/ws"
    assert {arm["arm"] for arm in diagnosis["arms"]} == set(ARMS)
    verdict = sandbox.check_access("read", "../outside/secret")
    assert verdict.keys() >= pinfold.AccessVerdict.__required_keys__
    assert not verdict["allowed"]
    assert sandbox.check_access("write", "file")["allowed"]


def test_network_rules_allow_only_the_named_port(arm: ArmName, root: Path) -> None:
    def serve_once() -> None:
        with allowed.accept()[0] as connection:
            connection.sendall(b"hello")

    address = ("127.0.0.1", 0)
    with socket.create_server(address) as allowed, socket.create_server(address) as other:
        allowed_port, other_port = allowed.getsockname()[1], other.getsockname()[1]
        policy = Policy(read=["."], allow_host=[f"localhost:{allowed_port}"])
        sandbox = Sandbox(policy, arm=arm, journal=root / "run.jsonl")
        threading.Thread(target=serve_once, daemon=True).start()
        result = sandbox.run(["bash", "-c", f"cat </dev/tcp/127.0.0.1/{allowed_port}"], stdout=PIPE)
        assert result.stdout == b"hello"
        argv = ["bash", "-c", f": </dev/tcp/127.0.0.1/{other_port}"]
        assert sandbox.run(argv, stderr=DEVNULL).returncode == 1
        Sandbox(Policy(read=["."], net="on"), arm=arm).run(argv, check=True)
    records = pinfold.journal.read(root / "run.jsonl")
    assert [record["port"] for record in records if record["event"] == "net.connect"] == [
        allowed_port
    ]
