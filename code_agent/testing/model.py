"""The scripted model that a test holds."""

import threading
from collections.abc import Sequence
from typing import Self

from code_agent.testing.ledger import Request, Usage
from code_agent.testing.scripts import Scripts
from code_agent.testing.server import Server
from code_agent.testing.steps import Step


class ScriptedModel:
    """Serves scripted replies on a free loopback port, from threads of its own, inside a `with` block.

    `record=False` keeps no ledger, so that memory stays flat over a long run.
    """

    def __init__(self, *, record: bool = True) -> None:
        self.ledger: list[Request] = []
        self._record = record
        self._requests = 0
        self._scripts = Scripts()
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._url: str | None = None

    def __enter__(self) -> Self:
        if self._server:
            raise RuntimeError("This scripted model is already running")
        self._server = Server(self._answer)
        self._url = f"http://127.0.0.1:{self._server.server_address[1]}"
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop serving and cut every connection. The ledger stays readable."""
        server, self._server = self._server, None
        if server:
            server.close()

    def script(self, *replies: Step | Sequence[Step], when: str | None = None, repeat: bool = False) -> None:
        """Queue replies, one for each request. A list is one reply with several parts.

        `when` serves only conversations whose user messages hold that text; the last one mentioned wins.
        `repeat` uses up nothing: a conversation that holds n replies gets reply n, wrapping round.
        """
        with self._lock:
            self._scripts.add(replies, when, repeat)

    @property
    def url(self) -> str:
        if self._url is None:
            raise RuntimeError("The scripted model has not started; use `with ScriptedModel() as model:`")
        return self._url

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a client at this model."""
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "sk-ant-scripted-model-key",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "sk-scripted-openai-model-key",
        }

    @property
    def usage(self) -> Usage:
        """The sum of what was reported for the requests in the ledger."""
        return sum((request.usage for request in self.ledger), Usage())

    def _answer(self, request: Request) -> tuple[Sequence[Step], int]:
        with self._lock:
            self._requests += 1
            if self._record:
                self.ledger.append(request)
            return self._scripts.take(request), self._requests
