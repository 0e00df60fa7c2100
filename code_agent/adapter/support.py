"""What an open connection may need. It is a module of its own so that making an agent does not load it."""

from code_agent import processes
from code_agent._system.loops import on_loop
from code_agent._system.programs import state_folder
from code_agent.adapter.arguments import parse_arguments
from code_agent.adapter.versions import Versions
from code_agent.faults import LONGEST_PAUSE, MAX_RETRIES, crash, model_fault, server_words
from code_agent.tools.builtin.reading import MAX_LINE
from code_agent.tools.names import dotted, hashed_name

__all__ = [
    "LONGEST_PAUSE",
    "MAX_LINE",
    "MAX_RETRIES",
    "Versions",
    "crash",
    "dotted",
    "hashed_name",
    "model_fault",
    "on_loop",
    "parse_arguments",
    "processes",
    "server_words",
    "state_folder",
]
