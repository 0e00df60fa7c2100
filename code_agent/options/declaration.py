"""What an option declares besides its type: how it merges, where it holds, and its command-line flag."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field


class Flag(NamedTuple):
    """An option on the command line."""

    name: str
    metavar: str | None
    help: str
    kind: Literal["text", "list", "file", "count", "amount", "switch", "on"] = "text"
    """A `list` may be repeated and a `file` may not. A `switch` has a `--no-` form; `on` has none."""
    group: Literal["main", "sessions", "limits", "permissions", "check"] = "main"
    """Its heading in the help. Only `race` has the `check` flags."""


class Option(NamedTuple):
    """One option's declaration. Each default is the cautious choice, so a new option needs only `default`."""

    default: Any = None
    shown: str | None = None
    """The default in words, for the docs, where the value would not say enough."""
    accepts: str | None = None
    """The type that callers may pass, as source code, if it is wider than the parsed type."""
    flag: Flag | None = None
    merge: Literal["replace", "by key", "add", "combine"] = "replace"
    """How a later level's value joins an earlier one's. With `combine`, every level's value still applies."""
    chain: Literal["same", "may differ", "own"] = "same"
    """Among the adapters of a failover chain. An `own` value suits one vendor, so they cannot share it."""
    teammates: Literal["inherit", "narrow", "own", "leader only"] = "inherit"
    """Whether a teammate gets the leader's value, may tighten it, has its adapter's, or has none.

    A `narrow` option needs a line in `teams.roster` that picks the tighter of two values.
    """
    fleet: Literal[
        "worker", "key", "unsupported", "callback", "worker callback", "free", "limit", "switch", "examined"
    ] = "worker"
    """Who may set it on a fleet.

    - `worker`: only the worker's config. So is a `key`, which must also stay out of workflow history.
    - `unsupported`: nobody.
    - `callback`: the caller, in whose process it runs. A `worker callback` cannot reach the caller.
    - `free`: the caller, to any value.
    - `limit`: the caller, no higher than the worker's config.
    - `switch`: the caller, to its default or to the value in the worker's config.
    - `examined`: the caller, subject to a check of its own in `fleet.ceiling` or `fleet.objections`.
    """
    fleet_reason: str = "only the worker's own config sets it"
    """What a caller is told who may not set it."""
    session: Literal["continues", "names"] | None = None
    """If set, only a conversation's first turn gets it. One that `names` a session suits no batch or race."""
    needs: tuple[tuple[str, ...], str] | None = None
    """The options of which one must be set for it to have any effect, and the error if none is."""
    python_only: bool = False
    """Whether it holds functions or objects, which a config file cannot."""

    def field(self) -> Any:
        """The pydantic field that carries this declaration."""
        field = Field(default=self.default)
        field.metadata.append(self)
        return field


def fields_set(section: BaseModel) -> dict[str, Any]:
    """The fields that were set, without those that only have their default."""
    return {name: value for name, value in section if name in section.model_fields_set}


def by_key(earlier: Any, later: Any) -> Any:
    """Merge two dicts, or two sections of one class, at every depth. Any other value is replaced."""
    if isinstance(later, dict) and isinstance(earlier, Mapping):
        return {**earlier, **{key: by_key(earlier.get(key), value) for key, value in later.items()}}
    if isinstance(later, BaseModel) and isinstance(earlier, type(later)):
        return earlier.model_copy(
            update={name: it for name, it in fields_set(later).items() if it is not None}
        )
    return later
