"""Makes tools of Python functions."""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model


class Arguments:
    """Checks a model's arguments against parameters, given by the name that the model uses."""

    def __init__(self, tool: str, parameters: Mapping[str, inspect.Parameter]) -> None:
        self._tool = tool
        self._parameters = parameters
        # Numbered fields, since a parameter may be called `schema`, `json` or `_private`.
        fields: dict[str, Any] = {
            f"p{number}": (
                each.annotation,
                Field(... if each.default is each.empty else each.default, alias=key),
            )
            for number, (key, each) in enumerate(parameters.items())
        }
        self._model: type[BaseModel] = create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)

    def check(self, input: Mapping[str, Any]) -> dict[str, Any]:
        """The values by parameter name, or a ValueError that tells the model what to mend."""
        try:
            values = self._model.model_validate(input)
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10]
            )
            raise ValueError(
                f"Invalid arguments for {self._tool}: {faults}. It takes: {', '.join(self._parameters) or 'nothing'}."
            ) from error
        return {each.name: value for each, (_, value) in zip(self._parameters.values(), values, strict=True)}
