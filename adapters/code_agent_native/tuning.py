"""The options that shape a model's requests."""

from dataclasses import dataclass

from code_agent.adapter import Options, Reasoning, UnsupportedError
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
    """Raises UnsupportedError."""
    if google_search and route.provider.wire != "gemini":
        raise UnsupportedError("google_search needs a Gemini model, on the Gemini API or Vertex AI.")
    return Tuning(options.reasoning, options.temperature, options.max_output_tokens, google_search)
