"""A Python function as a tool. Its signature and docstring are what the model sees."""

from importlib.metadata import version

from code_agent import create_agent, tool


@tool(read_only=True)
def installed_version(package: str) -> str:
    """The version of a package in this Python environment.

    Args:
        package: Its name on PyPI.
    """
    return version(package)


result = create_agent(custom_tools=[installed_version]).prompt_sync("Which pydantic is installed?")
result.raise_for_status()
for call in result.tool_calls:
    print(call.name, call.input, "->", call.output)
print(result.text)
