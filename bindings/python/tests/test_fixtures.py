"""Runs the scenarios in `fixtures/`, whose format `fixtures/README.md` describes."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pytest

import pinfold
from support import ARMS, REPOSITORY, ArmName

PATHS = sorted((REPOSITORY / "fixtures").glob("*.toml"))


def test_the_scenarios_are_found() -> None:
    assert PATHS


@pytest.mark.filterwarnings("ignore::pinfold.SandboxWarning")
@pytest.mark.parametrize("arm_name", [None, *ARMS])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_scenario(
    path: Path, arm_name: ArmName | None, root: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    scenario = tomllib.loads(path.read_text())
    monkeypatch.setenv("HOME", str(root / scenario.get("home", "home")))
    for name, node in scenario.get("tree", {}).items():
        create_node(root / name, node)
    for run in scenario["run"]:
        if arm_name is None:
            stdout = subprocess.check_output(["sh", "-c", run["script"]], text=True)
            assert stdout == run.get("unconfined", run.get("stdout", ""))
        else:
            check_jailed_run(run, arm_name, root)


def create_node(path: Path, node: str | dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(node, str):
        path.write_text(node)
    elif "link" in node:
        path.symlink_to(node["link"])
    elif "copy" in node:
        shutil.copy(node["copy"], path)
    else:
        path.mkdir(exist_ok=True)


def check_jailed_run(run: dict[str, Any], arm: ArmName, root: Path) -> None:
    policy = pinfold.Policy(**run["policy"])
    for layer in run.get("within", []):
        policy = policy.within(pinfold.Policy(**layer))
    journal_path = root / "run.jsonl"
    sandbox = pinfold.Sandbox(policy, arm=arm, journal=journal_path, journal_sync=False)
    if run["verdict"] == "admitted":
        result = sandbox.run(["sh", "-c", run["script"]], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (0, run.get("stdout", "")), result
    else:
        with pytest.raises(pinfold.RefusedError):
            sandbox.run(["sh", "-c", run["script"]])

    records = list(pinfold.journal.read(journal_path))
    journal_path.unlink()
    names = [record["event"] for record in records]
    expected_counts = (1, 0) if run["verdict"] == "admitted" else (0, 1)
    assert (names.count("exec"), names.count("run.refused")) == expected_counts
    check_file_events(records, run["events"], root)
    for name, node in run.get("after", {}).items():
        check_node(root / name, node)


def check_file_events(
    records: list[dict[str, Any]], expected_events: list[dict[str, str]], root: Path
) -> None:
    def make_relative(path: str) -> str:
        return "" if path == str(root) else path.removeprefix(f"{root}/")

    events = []
    for record in records:
        if record["event"] == "fs.pinned" and os.path.lexists(record["judged"]):
            stat = os.lstat(record["judged"])
            assert (record["dev"], record["ino"]) == (str(stat.st_dev), str(stat.st_ino))
        is_compared = record["event"].startswith("fs.") and record["event"] != "fs.denied"
        if is_compared and Path(record["judged"]).is_relative_to(root):
            keys = record.keys() & {"event", "access", "judged", "resolved"}
            events.append(sorted((key, make_relative(record[key])) for key in keys))
    assert sorted(events) == sorted(sorted(event.items()) for event in expected_events)


def check_node(path: Path, node: str | dict[str, Any]) -> None:
    if isinstance(node, str):
        assert path.read_text() == node
    elif "link" in node:
        assert os.readlink(path) == node["link"]
    elif "copy" in node:
        assert path.read_bytes() == Path(node["copy"]).read_bytes()
    else:
        assert os.path.lexists(path) == node["exists"]
