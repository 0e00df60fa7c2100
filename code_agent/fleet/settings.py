"""What the option `temporal` says. Nothing of Temporal is imported here."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError
from pydantic.alias_generators import to_snake

from code_agent.errors import ConfigError, UnsupportedError, unknown
from code_agent.options import Key
from code_agent.options.section import NO_FLAG, Count, Section

TASK_QUEUE = "code-agent"


def _filled(text: str) -> str:
    if not text.strip():  # as from an unset variable
        raise ValueError("it is empty")
    return text.strip()


Name = Annotated[str, AfterValidator(_filled)]


class TemporalSettings(Section):
    """What is left out comes from Temporal's own config file and `TEMPORAL_*` variables."""

    address: Name | None = None
    namespace: Name | None = None
    task_queue: Name = Field(default_factory=lambda: os.environ.get("TEMPORAL_TASK_QUEUE") or TASK_QUEUE)
    profile: Name | None = None
    api_key: Key | None = None
    """Temporal's, not a model's."""
    tls: bool | None = None
    client: Any = None
    """A connected `temporalio.client.Client`, in place of all of the above but `task_queue`."""
    storage: Name | None = Field(default_factory=lambda: os.environ.get("CODE_AGENT_STORAGE") or None)
    """The fsspec URL of a folder for large payloads."""
    heartbeat_timeout: Annotated[float, Field(ge=1, le=86_400), NO_FLAG] = 30
    """Seconds of silence after which a worker, or a caller that owes an approval, counts as gone."""
    attempts: Count = 5
    """How many workers may fail at one task. One that drains has not failed."""


def parse_settings(temporal: object) -> TemporalSettings:
    """`temporal` is an address, True, a mapping, a connected Client or TemporalSettings."""
    if not (find_spec("temporalio") and find_spec("fsspec")):
        raise UnsupportedError('A fleet needs the extra "temporal": pip install "code-agent-sdk[temporal]".')
    if isinstance(temporal, TemporalSettings):
        return temporal
    if isinstance(temporal, Mapping):
        values = {to_snake(str(key)): value for key, value in temporal.items() if value is not None}
    else:
        values = {} if temporal is True else {"address" if isinstance(temporal, str) else "client": temporal}
    for name in values.keys() - TemporalSettings.model_fields.keys():
        raise unknown("option", name, TemporalSettings.model_fields, "temporal")
    if "client" in values:
        if not isinstance(values["client"], getattr(sys.modules.get("temporalio.client"), "Client", ())):
            raise ConfigError(
                'The option temporal must be an address such as "localhost:7233", True, a mapping, '
                "or a connected temporalio Client."
            )
        for name in values.keys() & {"address", "namespace", "profile", "api_key", "tls"}:
            raise ConfigError(f"temporal.client is connected already, so leave out temporal.{name}.")
    try:
        return TemporalSettings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name, why = to_snake(str(problem["loc"][0])), problem["msg"].removeprefix("Value error, ")
        # Not chained: pydantic's error holds the input, which may be a key.
        raise ConfigError(f"The option temporal.{name} is not valid: {why}.") from None
