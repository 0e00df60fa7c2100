"""The adapter. Whatever imports `agents` or `openai` is loaded by `check`, off the event loop."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from code_agent.adapter import (
    Adapter,
    Capabilities,
    ConfigError,
    Connection,
    Credentials,
    Host,
    Options,
    Overrides,
    Setup,
    Variables,
    parse_hooks,
    unknown,
)
from code_agent_native.accounts import find_account, find_variables, takes_key
from code_agent_native.pools import Pools, tls_context
from code_agent_native.providers import route
from code_agent_native.settings import KEYS, as_vendor_keys, own_settings, second_accounts, settings_of
from code_agent_native.tuning import tuning_of
from code_agent_native.wires import load_wire

if TYPE_CHECKING:
    from code_agent.adapter import RunOptions

    class NativeOptions(RunOptions, total=False):
        """The run options, and the keys of `vendor.native` that are in `Settings`. See docs/native.md."""

        context_window: int | None
        max_result_tokens: int | None
        compaction: Mapping[str, Any] | None
        max_repeats: int | None
        vision: bool | None
        vision_model: object
        image_store: object
        google_search: bool | None


_KEYS = ("hooks", "model", *KEYS)
_TRACED_AS = {"gemini": "gcp.gemini", "vertex": "gcp.vertex_ai", "mistral": "mistral_ai"}


class NativeAgent(Adapter):
    """Our own coding loop, on any provider's model or a local one. It needs no vendor binary."""

    name = "native"
    capabilities = Capabilities(
        vendor="native",
        packages=("openai-agents", "openai", "anthropic"),
        arguments=KEYS,
        model_objects=True,
        resumes=True,
        moves=True,
        backends=True,
        fallback=True,
    )

    def __init__(self, **defaults: Unpack["NativeOptions"]) -> None:
        super().__init__(**as_vendor_keys(defaults))
        self._pools = Pools()

    def overrides(self, section: Mapping[str, Any]) -> Overrides:
        for key in section:
            if key not in _KEYS:
                raise unknown("key", key, _KEYS, "vendor.native")
        model, hooks = section.get("model"), section.get("hooks")
        if model is not None and not (isinstance(model, str) and model):
            raise ConfigError('vendor.native.model must be the name of a model, such as "gpt-5.5".')
        return Overrides(
            model=model,
            hooks={} if hooks is None else parse_hooks(hooks, "vendor.native.hooks"),
            own=own_settings(section),
        )

    def credentials(self, options: Options) -> Credentials:
        main, others = find_account(options), []
        with suppress(ConfigError):  # `check` raises it; here it would say that the loop has no credentials
            others = second_accounts(options)
        return replace(main, other_keys=tuple(each.api_key for each in others if each.api_key))

    def variables(self, options: Options) -> Variables:
        return find_variables(options)

    def takes_key(self, options: Options) -> bool:
        return takes_key(options)

    def second_models(self, options: Options) -> Sequence[Any]:
        return settings_of(options).second_models

    def priced_as(self, options: Options) -> str:
        return find_account(options).route.priced_as

    def provider(self, options: Options) -> str:
        # A model's name alone tells, so this holds where its key is missing.
        model = options.model
        named = isinstance(model, str)
        target = route(model, options.base_url, options.env) if named else find_account(options).route
        name = target.provider.name
        return _TRACED_AS.get(name, name)

    def sees_images(self, options: Options) -> bool:
        settings = settings_of(options)
        return bool(settings.vision_model) or settings.sees(find_account(options).route)

    def hosted_tools(self, options: Options) -> Mapping[str, str]:
        return {"google_search": "WebSearch"} if settings_of(options).google_search else {}

    def installed(self) -> None:
        if find_spec("agents") is None:
            raise ConfigError('The native loop needs openai-agents; run: pip install "code-agent-sdk"')

    def check(self, options: Options) -> None:
        import_module("code_agent_native.connection")
        main = find_account(options)
        load_wire(main, tuning_of(options, main.route, google_search=settings_of(options).google_search))
        for account in second_accounts(options):
            load_wire(account)
        # The first request would import this on the event loop.
        import_module("anyio._backends._asyncio")
        tls_context()

    @asynccontextmanager
    async def open(self, setup: Setup, host: Host) -> AsyncIterator[Connection]:
        from code_agent_native.connection import NativeConnection

        async with self._pools.borrow() as http:
            connection = NativeConnection(setup, host, http)
            await connection.restore()
            yield connection

    async def aclose(self) -> None:
        await self._pools.aclose()
