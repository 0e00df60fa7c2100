"""The line editor of a chat."""

import termios
from collections.abc import Iterable
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from code_agent.cli.ui.screen import escaped


class _Dropped(Exception):
    """Ctrl-C. As a KeyboardInterrupt it could end the event loop."""


class Editor:
    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @Condition
        def pasting() -> bool:
            # A terminal without bracketed paste would send each pasted line as a turn.
            waiting = self._session.app.key_processor.input_queue
            return any(each.key != Keys.CPRResponse for each in waiting)

        keys.add("enter", filter=pasting)(new_line)
        self._session: PromptSession[str] = PromptSession(
            key_bindings=keys,
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            interrupt_exception=_Dropped,
        )

    async def read(self, name: str) -> str:
        """The next message; empty after Ctrl-C. Raises EOFError after Ctrl-D."""
        with suppress(termios.error):
            termios.tcflush(0, termios.TCIFLUSH)  # a late answer to a question is no message
        try:
            return await self._session.prompt_async(
                [("bold ansimagenta", f"{escaped(name)}> ")], handle_sigint=False, set_exception_handler=False
            )
        except _Dropped:
            return ""
