"""What every group of options has in common."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveFloat, PositiveInt
from pydantic.alias_generators import to_camel


def _no_flag(number: object) -> object:
    if isinstance(number, bool):  # it would count as 1
        raise ValueError("it must be a number")
    return number


NO_FLAG = BeforeValidator(_no_flag)
Count = Annotated[PositiveInt, NO_FLAG]
Amount = Annotated[PositiveFloat, NO_FLAG]


class Section(BaseModel):
    """A group of options: unknown keys are errors, and camelCase works too."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )
