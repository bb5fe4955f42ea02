"""maturin's PEP 517 backend, preceded by the build of the executables that the wheel bundles.

If `PINFOLD_EXECUTABLES` is set, they are taken from that directory instead. There is no source
distribution, because the wheel is built from the whole repository.
"""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
EXECUTABLE_NAMES = ("pinfold", "pinfold-stage")


def build_executables() -> list[Path]:
    command = ["cargo", "build", "--locked", "--release", "--features=stage", "--bins"]
    command.append("--message-format=json-render-diagnostics")
    messages = subprocess.check_output(command, cwd=PACKAGE_DIRECTORY.parents[1]).splitlines()
    return [Path(path) for line in messages if (path := json.loads(line).get("executable"))]


def bundle_executables() -> None:
    directory = os.environ.get("PINFOLD_EXECUTABLES")
    paths = (
        [Path(directory, name) for name in EXECUTABLE_NAMES] if directory else build_executables()
    )
    destination = PACKAGE_DIRECTORY / "python/pinfold/bin"
    subprocess.run(["install", "-D", "--strip", "-t", destination, *paths], check=True)


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    bundle_executables()
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    bundle_executables()
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
