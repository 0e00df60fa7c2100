"""Makes the model for a name, with only its own wire imported."""

from importlib import import_module
from typing import TYPE_CHECKING

from code_agent.adapter import Host, Setup
from code_agent_native.accounts import Account, account_of

if TYPE_CHECKING:
    from httpx2 import AsyncClient

    from code_agent_native.model import StreamingModel


def load_wire(account: Account) -> "type[StreamingModel]":
    """Slow the first time, so call it first in a worker thread: in `check`, for each model of the run."""
    wire = account.route.provider.wire
    module = import_module(f"code_agent_native.{wire}")
    model: type[StreamingModel] = getattr(module, f"{wire.title()}Model")
    return model


def make_model(setup: Setup, host: Host, http: "AsyncClient", model: object = None) -> "StreamingModel":
    """The setup's model, or a second one with its own provider's key. Raises ConfigError.

    A second model takes none of the setup's `reasoning`, `temperature` and `max_output_tokens`.
    """
    account = account_of(setup, model)
    return load_wire(account)(account, setup if model is None else None, host, http)
