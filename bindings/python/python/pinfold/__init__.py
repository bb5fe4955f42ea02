"""Run a program, or open a file, with exactly the paths that a policy grants.

sandbox = pinfold.Sandbox(pinfold.Policy(write=["."], deny=[".env"]))
result = sandbox.run(["make", "all"], capture_output=True, text=True)
text = sandbox.guard().read_text("out/report.txt")
"""

from subprocess import DEVNULL, PIPE, STDOUT, CalledProcessError, TimeoutExpired

from . import journal
from ._asyncio import AsyncProcess
from ._checkpoint import Change, Checkpoint, CheckpointStore, Recording
from ._command import CommandOptions, CompletedProcess, SpawnOptions, WrappedCommand
from ._errors import (
    CannotRunError,
    ConflictError,
    DeniedError,
    Error,
    HostError,
    InternalError,
    JournalError,
    OperationError,
    PolicyError,
    ProgramNotFoundError,
    RefusedError,
    SandboxWarning,
)
from ._guard import Guard
from ._native import VERSION
from ._policy import Policy, PolicyKeys
from ._popen import Popen
from ._sandbox import Sandbox, SandboxOptions, doctor
from ._types import (
    AccessVerdict,
    Conflict,
    Diagnosis,
    Explanation,
    FileState,
    Report,
    RollbackReport,
    RunStatus,
    SaveFailure,
)

__version__ = VERSION
__all__ = [
    "DEVNULL",
    "PIPE",
    "STDOUT",
    "AccessVerdict",
    "AsyncProcess",
    "CalledProcessError",
    "CannotRunError",
    "Change",
    "Checkpoint",
    "CheckpointStore",
    "CommandOptions",
    "CompletedProcess",
    "Conflict",
    "ConflictError",
    "DeniedError",
    "Diagnosis",
    "Error",
    "Explanation",
    "FileState",
    "Guard",
    "HostError",
    "InternalError",
    "JournalError",
    "OperationError",
    "Policy",
    "PolicyError",
    "PolicyKeys",
    "Popen",
    "ProgramNotFoundError",
    "Recording",
    "RefusedError",
    "Report",
    "RollbackReport",
    "RunStatus",
    "Sandbox",
    "SandboxOptions",
    "SandboxWarning",
    "SaveFailure",
    "SpawnOptions",
    "TimeoutExpired",
    "WrappedCommand",
    "doctor",
    "journal",
]
