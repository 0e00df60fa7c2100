"""A new process's first tasks: all adapters at once, with an MCP server. It exits with 1 if one fails.

It prints the packages of others that were imported while another thread could have been importing them.
"""

import asyncio
import json
import sys
from tempfile import mkdtemp

from code_agent import create_agent
from code_agent._system import loading

SERVER = {"id": "test", "command": sys.executable, "args": ["-m", "code_agent.testing.mcp_server"]}
OPTIONS = {"mcp": {"servers": [SERVER]}, "tools": {"deny": ["Read(.env)"]}}
unguarded = set()


class Watcher:
    def find_spec(self, name, path=None, target=None):
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":  # it is only looked for
            return
        top = name.partition(".")[0]
        if not (top in sys.stdlib_module_names or top.startswith("code_agent") or loading._lock._is_owned()):
            unguarded.add(name)


async def main():
    agents = [create_agent(name, repo_path=mkdtemp(dir=".")) for name in ("claude", "codex", "native")]
    sys.meta_path.insert(0, Watcher())
    try:
        for result in await asyncio.gather(*(agent.prompt("Echo.", **OPTIONS) for agent in agents)):
            result.raise_for_status()
            assert [call.output for call in result.tool_calls] == ["hello"]
    finally:
        await asyncio.gather(*(agent.aclose() for agent in agents))


if __name__ == "__main__":
    asyncio.run(main())
    print(json.dumps(sorted(unguarded & sys.modules.keys())))
