"""A task as it crosses the network, and the checks that its caller can make."""

import base64
import math
import os
import re
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic.alias_generators import to_snake

from code_agent.errors import Advice, ConfigError
from code_agent.images import Image
from code_agent.options import AGENT_ONLY, OPTIONS, parse_options
from code_agent.options.declaration import fields_set
from code_agent.options.section import Section
from code_agent.prompts import Parts, Prompt, parts_of

Callbacks = dict[str, Callable[..., Any]]

_NO_KEYS = "keys never enter workflow history; give it to the worker"
_URL = re.compile(r"(?P<scheme>https?|ssh|git|file)://(?P<authority>[^/]*)(?P<path>/.*)?")
_SCP = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*:(?!:|//|-)[^@]+")
_HOST = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d+)?")
_BAD_REF = re.compile(r"^[-+/.]|[\s~^:?*\[\\]|\.\.|@\{|//|[/.]$")


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | Mapping) else value


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class EncodedImage(_Data):
    base64: str


class RequestedAdapter(_Data):
    """An adapter by name, and the options that are its alone in a failover chain."""

    name: str
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given


class BudgetLeft(_Data):
    """What a batch had left when it sent the task. Unlike a limit, it may be above the worker's own."""

    tokens: int | None = None
    usd: float | None = None


class TaskRequest(_Data):
    """One task, as JSON. It is kept in workflow history, so it holds no key."""

    prompt: Annotated[list[str | EncodedImage], BeforeValidator(_listed)]
    repo_url: str
    ref: str | None = None
    """A branch, a tag or a commit; by default the repo's own default branch."""
    adapters: Annotated[list[RequestedAdapter], BeforeValidator(_listed)] = []
    """Several are a failover chain. With none, the worker chooses."""
    options: Annotated[list[dict[str, Any]], BeforeValidator(_listed)] = []
    """Run options, level by level; later ones win. Tools and MCP servers are the worker's, by name."""
    budget: BudgetLeft | None = None

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        check_repo(self.repo_url, self.ref)
        for level in (*self.options, *(choice.options for choice in self.adapters)):
            check_no_key(level)
        return self

    def parts(self) -> Parts:
        """The prompt as `Agent.run` takes it. Raises ConfigError."""
        try:
            return [
                part if isinstance(part, str) else Image(base64.b64decode(part.base64, validate=True))
                for part in self.prompt
            ]
        except ValueError:
            raise ConfigError("A picture in the prompt is not valid base64.") from None


def check_no_key(level: Mapping[str, Any]) -> None:
    """Raise ConfigError if these options hold a key, as an option or in `env`."""
    for name in level:
        if (option := OPTIONS.get(to_snake(name))) and option.fleet == "key":
            raise _cannot_send(name, _NO_KEYS)
    if isinstance(given := level.get("env"), Mapping):
        from code_agent.permissions.protected import inherited_variables

        env = {str(name): str(value) for name, value in given.items()}
        for name in sorted(env.keys() - inherited_variables(env, secrets=False, keys=()).keys()):
            raise _cannot_send(f"env.{name}", _NO_KEYS)


def check_repo(url: str, ref: str | None = None) -> None:
    """Raise ConfigError unless git can only take these for an address and a name, with no secret in them."""
    found = _URL.fullmatch(url)
    user = found["authority"].rpartition("@")[0] if found else ""
    if found and (":" in user or (user and found["scheme"] != "ssh") or "?" in url):
        raise ConfigError(
            "The repo's URL holds a user, a password or a query, which would enter workflow history; "
            "leave it out, and give the worker's git its credentials."
        )
    if found and found["scheme"] == "file":
        valid = bool(found["path"]) and not found["authority"]
    else:
        valid = bool(_HOST.fullmatch(found["authority"]) if found else _SCP.fullmatch(url))
    if not (valid and url.isprintable()):
        shown = url.rpartition("@")[2][:200]  # without what may be a password
        raise ConfigError(
            f"A worker clones the repo, so it needs a git URL such as https://example.com/team/repo.git, "
            f"not {shown!r}. For a folder that the workers share, write file:///path."
        )
    if ref is not None and (not ref or not ref.isprintable() or _BAD_REF.search(ref)):
        raise ConfigError(f"The ref {ref[:200]!r} is not the name of a branch, a tag or a commit.")


def make_request(
    prompt: Prompt, choice: object = None, levels: Sequence[Mapping[str, Any]] = ()
) -> tuple[TaskRequest, Callbacks]:
    """The request, and the callbacks that stay here, by option. It may read a config file, so it blocks.

    `choice` is what `create_agent` was given, and `levels` are its defaults and then the run's options.
    Raises ConfigError for what cannot cross the network.
    """
    if isinstance(prompt, AsyncIterable):
        raise ConfigError("An async iterable of turns cannot cross the network; give the task one prompt.")
    adapters, options, kept = _split(choice, levels)
    url, ref = kept.pop("repo_url", None), kept.pop("ref", None)
    if url is None:
        raise ConfigError(
            "A worker clones the repo, so the task needs its git URL; ",
            Advice("repo_url", "pass repo_url"),
            ".",
        )
    parts = [part if isinstance(part, str) else EncodedImage(base64=part.base64) for part in parts_of(prompt)]
    return TaskRequest(prompt=parts, repo_url=url, ref=ref, adapters=adapters, options=options), kept


def check_defaults(choice: object = None, levels: Sequence[Mapping[str, Any]] = ()) -> None:
    """Raise what `make_request` would for these, before the prompt and the repo are known."""
    _split(choice, levels)


def _split(
    choice: object, levels: Sequence[Mapping[str, Any]]
) -> tuple[list[RequestedAdapter], list[dict[str, Any]], dict[str, Any]]:
    """Returns the chain, the levels to send, and a dict of the callbacks, `repo_url` and `ref`."""
    chain, shared = _chain(choice)
    given = [dict(level) for level in levels]
    for named in filter(None, [level.pop("adapter", None) for level in given]):
        if [name for name, _ in chain] not in ([], [named]):
            shared.pop("model", None)  # it was meant for the config's own adapter
        chain = [each for each in chain if each[0] == named] or [(named, {})]
    kept: dict[str, Any] = {}
    adapters = [
        RequestedAdapter(name=name, options=_level(_as_options(name, own), kept)) for name, own in chain
    ]
    if len(chain) == 1:
        shared = _as_options(chain[0][0], shared)
    options = [_level(level, kept) for level in (shared, *given)]
    if len(adapters) == 1:
        options, adapters = [adapters[0].options, *options], [RequestedAdapter(name=adapters[0].name)]
    return adapters, [level for level in options if level], kept


def _chain(choice: object) -> tuple[list[tuple[str, dict[str, Any]]], dict[str, Any]]:
    """Each adapter's name and own options, and the options that they share."""
    from pathlib import Path

    from code_agent.adapter import Adapter
    from code_agent.options.file import FORMATS, read_config

    if choice is None:
        return [], {}
    if isinstance(choice, Adapter):
        return [(choice.name, fields_set(choice.defaults))], {}
    if isinstance(choice, os.PathLike) or (
        isinstance(choice, str) and Path(choice).suffix.lower() in FORMATS
    ):
        return _chain(read_config(Path(choice)))
    if isinstance(choice, str):
        return [(choice.strip(), {})], {}
    if isinstance(choice, Mapping):
        shared = dict(choice)
        chain, more = _chain(shared.pop("adapter", None))
        return chain, more | shared
    if not isinstance(choice, list | tuple):
        raise ConfigError("create_agent takes an adapter, its name, a mapping or a config file's path.")
    links = [_chain(each) for each in choice]
    if not links or any(len(chain) != 1 for chain, _ in links):
        raise ConfigError('Each entry of a chain must name one adapter, such as "codex".')
    return [(chain[0][0], chain[0][1] | own) for chain, own in links], {}


def _as_options(adapter: str, given: dict[str, Any]) -> dict[str, Any]:
    """With the arguments of the adapter's own constructor as run options, if it is installed here."""
    from code_agent.adapter.registry import adapter_class, adapter_names

    if not given or adapter not in adapter_names():
        return given
    kind = adapter_class(adapter)
    own = {name: given[name] for name in kind.capabilities.arguments if name in given and name != "binary"}
    if not own:
        return given
    rest = {name: value for name, value in given.items() if name not in own}
    return rest | fields_set(kind(**own, vendor=given.get("vendor")).defaults)


def _level(given: Mapping[str, Any], kept: dict[str, Any]) -> dict[str, Any]:
    """One level as JSON, checked as it would be here. What is not a worker's option goes to `kept`."""
    values, named = {}, {}
    for key, value in given.items():
        name = to_snake(str(key))
        option = OPTIONS.get(name)
        if value is None or name in (*AGENT_ONLY, "temporal"):
            continue
        if name in ("repo_url", "repo_path"):
            check_repo(url := str(value))
            kept["repo_url"] = url
        elif name == "binary":
            raise _cannot_send(name, "a worker uses its own; put it in the worker's config")
        elif option and option.fleet == "unsupported":
            if value is not False:
                raise _cannot_send(name, option.fleet_reason)
        elif option and option.fleet in ("worker", "key"):
            if value not in (option.default, [], (), {}):
                raise _cannot_send(name, _NO_KEYS if option.fleet == "key" else option.fleet_reason)
        elif name == "ref":
            kept["ref"] = str(value)
        elif name == "mcp":  # parsed, it would take in this machine's variables
            named[name] = server_names(value)
        else:
            values[key] = value
    values = fields_set(parse_options(values))
    kept |= {
        name: values.pop(name)
        for name in list(values)
        if OPTIONS[name].fleet in ("callback", "worker callback")
    }
    check_no_key(values)
    if not all(isinstance(each, str) for each in values.get("custom_tools", ())):
        raise _cannot_send("custom_tools", "register the function on the worker, and give its name here")
    if isinstance(schema := values.get("output_schema"), type):
        from code_agent.tools.output import Shape

        Shape(schema)  # it explains a model that has no JSON Schema
        values["output_schema"] = schema.model_json_schema()  # type: ignore[attr-defined]
    return {name: _plain(value, name) for name, value in values.items()} | named


def server_names(given: object) -> dict[str, list[str]]:
    """The `mcp` option of a request: a list of names, or a mapping with `servers` and `allow_tools`."""
    fields = given if isinstance(given, Mapping) else {"servers": given}
    lists: dict[str, Any] = {to_snake(str(key)): value for key, value in fields.items() if value is not None}
    if lists.keys() <= {"servers", "allow_tools"} and all(
        isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        for names in lists.values()
    ):
        return {key: list(names) for key, names in lists.items()}
    raise _cannot_send(
        "mcp", 'register the server on the worker, and give its name here, as in mcp=["tracker"]'
    )


def _plain(value: object, where: str) -> Any:
    if isinstance(value, Section):
        value = fields_set(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(each, f"{where}.{key}") for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, where) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise _cannot_send(where, "give a finite number, or leave it out")
    if value is None or isinstance(value, str | int | float):
        return value
    kind = "function" if callable(value) else type(value).__name__
    raise _cannot_send(where, f"it holds a {kind} of this process, so give a name or set it on the worker")


def _cannot_send(option: str, why: str) -> ConfigError:
    return ConfigError(f"The option {option} cannot cross the network: {why}.")
