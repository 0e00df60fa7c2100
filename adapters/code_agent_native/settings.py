"""The loop's own settings, which are arguments of NativeAgent and keys of `vendor.native`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, ValidationError

from code_agent.adapter import NO_FLAG, ConfigError, Options, unknown
from code_agent_native.accounts import Account, beside, find_account
from code_agent_native.image_stores import ImageStore
from code_agent_native.providers import Route


def _model(model: object) -> object:
    if not (model.strip() if isinstance(model, str) else model is None or hasattr(model, "get_response")):
        raise ValueError("it must be the name of a model, or an agents.Model")
    return model


def _repeats(count: int) -> int:
    if count == 1:
        raise ValueError("it must be 2 or more, or 0 to allow any repetition")
    return count


_Model = Annotated[object, AfterValidator(_model)]
_CONFIG = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)


class Compaction(BaseModel):
    model_config = _CONFIG

    threshold: Annotated[float, Field(gt=0, le=1), NO_FLAG] = 0.8
    keep_messages: Annotated[int, Field(ge=1, strict=True)] = 10
    model: _Model = None


class Settings(BaseModel):
    """See docs/native.md."""

    model_config = _CONFIG

    context_window: Annotated[int, Field(ge=1000)] | None = None
    max_result_tokens: Annotated[int, Field(ge=100)] = 20_000
    compaction: Compaction = Compaction.model_construct()
    max_repeats: Annotated[int, Field(ge=0, strict=True), AfterValidator(_repeats)] = 5
    vision: StrictBool | None = None
    vision_model: _Model = None
    image_store: ImageStore | None = None
    google_search: StrictBool = False

    @property
    def second_models(self) -> list[object]:
        return [model for model in (self.compaction.model, self.vision_model) if model]

    def sees(self, route: Route) -> bool:
        """Whether the main model takes images itself."""
        return route.vision if self.vision is None else self.vision


KEYS = tuple(Settings.model_fields)
_DEFAULTS = Settings.model_construct()


def parse_settings(section: Mapping[str, Any]) -> Settings:
    """Take the loop's keys from a `vendor.native` section. None means not given."""
    given = {key: section[key] for key in KEYS if section.get(key) is not None}
    if not given:
        return _DEFAULTS
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        *parents, last = ["vendor.native", *map(str, problem["loc"])]
        if problem["type"] == "extra_forbidden":
            raise unknown("key", last, Compaction.model_fields, ".".join(parents)) from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{'.'.join(parents)}.{last} is not valid: {reason}.") from None


def own_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """One level's keys, checked, for `Overrides.own`."""
    parse_settings(section)
    return {key: section[key] for key in KEYS if section.get(key) is not None}


def as_vendor_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """NativeAgent's arguments as run options, with the loop's own moved to `vendor.native`."""
    options = {key: value for key, value in arguments.items() if key not in KEYS}
    vendor = options.get("vendor") or {}
    # A `vendor` of the wrong shape is left for the core to explain.
    if (own := own_settings(arguments)) and isinstance(vendor, Mapping):
        section = vendor.get("native") or {}
        if isinstance(section, Mapping):
            options["vendor"] = {**vendor, "native": {**own, **section}}
    return options


def settings_of(options: Options) -> Settings:
    return parse_settings(options.vendor.get("native", {}))


def second_accounts(options: Options) -> list[Account]:
    """Those of the summarising and vision models, and of the sub-agents. Raises ConfigError."""
    settings, main = settings_of(options), find_account(options)
    if settings.vision_model and not beside(main, settings.vision_model).route.vision:
        raise ConfigError(f'The vision_model "{settings.vision_model}" cannot see images; name one that can.')
    if settings.image_store is not None and not settings.vision_model:
        raise ConfigError("image_store keeps images for a vision_model; name one, or leave the store out.")
    delegated = [each.model for each in options.agents.values() if each.model != "inherit"]
    return [beside(main, model) for model in (*settings.second_models, *delegated)]
