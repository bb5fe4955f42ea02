"""What a command or a guard may access."""

import tomllib
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack, final

from . import _native
from ._errors import PolicyError
from ._types import StrPath


class PolicyKeys(TypedDict, total=False):
    """The keys of a policy file, and the values of `${cwd}` and `~`."""

    read: Iterable[StrPath]
    write: Iterable[StrPath]
    exec: Iterable[StrPath]
    connect: Iterable[StrPath]
    device: Iterable[StrPath]
    deny: Iterable[StrPath]
    deny_write: Iterable[StrPath]
    redact: Iterable[StrPath]
    except_: Iterable[StrPath]
    env: Iterable[str]
    profile: Iterable[str]
    net: Literal["off", "on", "filtered"]
    allow_host: Iterable[str]
    deny_host: Iterable[str]
    publish: Iterable[str | int]
    private_home: bool
    portable_names: bool
    system: bool
    unrestricted: bool
    cwd: StrPath | None
    home: StrPath | None


@final
class Policy:
    """An immutable policy. With no keys it grants the system baseline and nothing else.

    Relative paths, `~` and profiles are resolved when a `Sandbox` is created from it, so a pickled
    policy applies to the host that loads it.
    """

    __slots__ = ("_native",)

    def __init__(self, **keys: Unpack[PolicyKeys]) -> None:
        self._native = _native.Policy({key.removesuffix("_"): keys[key] for key in keys})  # type: ignore[literal-required]

    @staticmethod
    def from_file(path: StrPath) -> "Policy":
        """Reads a policy file. Commands that run under the policy cannot modify that file."""
        return _wrap_policy(_native.Policy.from_file(path))

    @staticmethod
    def from_toml(text: str) -> "Policy":
        """Parses the text of a policy file."""
        return _wrap_policy(_native.Policy.from_toml(text))

    def to_toml(self) -> str:
        """Returns the text of a policy file, which has no key for `cwd` and `home`."""
        return self._native.to_toml()

    def merge(self, other: "Policy") -> "Policy":
        """Returns a policy with the entries of both."""
        return _wrap_policy(self._native.merge(get_native_policy(other)))

    def within(self, outer: "Policy") -> "Policy":
        """Returns a policy that allows only what both this one and `outer` allow."""
        return _wrap_policy(self._native.within(get_native_policy(outer)))

    def __getstate__(self) -> bytes:
        return self._native.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._native = _native.Policy.from_bytes(state)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Policy):
            return NotImplemented
        return self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.__getstate__())

    def __repr__(self) -> str:
        try:
            return _format_layer(tomllib.loads(self.to_toml()))
        except PolicyError:
            return object.__repr__(self)


def get_native_policy(policy: object) -> _native.Policy:
    if not isinstance(policy, Policy):
        raise TypeError(f"expected a pinfold.Policy, not {type(policy).__name__}")
    return policy._native


def _wrap_policy(native: _native.Policy) -> Policy:
    policy = object.__new__(Policy)
    policy._native = native
    return policy


def _format_layer(keys: dict[str, Any]) -> str:
    outer_layers = "".join(f".within({_format_layer(layer)})" for layer in keys.pop("within", ()))
    if "env" in keys:
        # A value may be a secret.
        parts = (entry.partition("=") for entry in keys["env"])
        keys["env"] = [name + (separator and "=...") for name, separator, _ in parts]
    if "except" in keys:
        keys["except_"] = keys.pop("except")
    arguments = ", ".join(f"{key.replace('-', '_')}={value!r}" for key, value in keys.items())
    return f"Policy({arguments}){outer_layers}"
