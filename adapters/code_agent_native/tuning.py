"""The options that shape a model's requests."""

from dataclasses import dataclass

from code_agent.errors import ConfigError, UnsupportedError
from code_agent.options import Options, Reasoning
from code_agent.permissions.policy import Policy
from code_agent_native.providers import Route


@dataclass(frozen=True, slots=True)
class Tuning:
    reasoning: Reasoning | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    google_search: bool = False

    @property
    def effort(self) -> str | None:
        """`reasoning`, in OpenAI's words."""
        return "none" if self.reasoning == "off" else self.reasoning


def tuning_of(options: Options, route: Route, *, google_search: bool) -> Tuning:
    """Raises ConfigError or UnsupportedError."""
    if google_search:
        _check_search(options, route)
    return Tuning(options.reasoning, options.temperature, options.max_output_tokens, google_search)


def _check_search(options: Options, route: Route) -> None:
    """Google runs the searches, so the gate cannot judge them one by one: WebSearch must be free to run."""
    if route.provider.wire != "gemini":
        raise UnsupportedError("google_search needs a Gemini model, on the Gemini API or Vertex AI.")
    if not (options.network or options.permission_mode == "permissive"):
        raise ConfigError('google_search reaches the web; pass network=True or permission_mode="permissive".')
    rules = [options.tools] if options.tools else []
    # The core has checked the rules' names, so any that are not built in are the caller's tools.
    names = [
        name for each in rules for name in (*(each.allow or ()), *each.deny, *each.ask, *each.auto_approve)
    ]
    verdict = Policy("permissive", rules, [options.repo_path.absolute()], custom=names).judge("WebSearch", {})
    if verdict.denial or verdict.questions:
        raise ConfigError(
            "google_search cannot be used while WebSearch is switched off or needs approval. "
            "Drop the option, or change the tools rules."
        )
