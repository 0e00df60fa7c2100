"""Makes the model for a name, with only its own wire and SDK imported."""

from typing import TYPE_CHECKING

from code_agent.adapter import Host, Setup, load
from code_agent_native.accounts import Account, account_of
from code_agent_native.tuning import Tuning

if TYPE_CHECKING:
    from httpx2 import AsyncClient

    from code_agent_native.model import StreamingModel


def load_wire(account: Account, tuning: Tuning | None = None) -> None:
    """Import a model's wire and let it refuse what it cannot honour. Call it in a worker thread."""
    _wire(account).prepare(account, tuning or Tuning())


def make_model(setup: Setup, host: Host, http: "AsyncClient", model: object = None) -> "StreamingModel":
    """The setup's model, or a second one with its own provider's key. Raises ConfigError.

    A second model takes none of the setup's `reasoning`, `temperature` and `max_output_tokens`.
    """
    account, search = account_of(setup, model), bool(setup.own.get("google_search"))
    tuning = Tuning(setup.reasoning, setup.temperature, setup.max_output_tokens, search)
    return _wire(account)(account, tuning if model is None else Tuning(), host, http)


def _wire(account: Account) -> "type[StreamingModel]":
    wire = account.route.provider.wire
    module, name = (wire, wire.title()) if account.model is None else ("objects", "Object")
    model: type[StreamingModel] = getattr(load(f"code_agent_native.{module}"), f"{name}Model")
    return model
