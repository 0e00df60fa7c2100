"""Makes one task's tools out of what its servers list."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from mcp import Client, MCPError, types

from code_agent._mcp import results
from code_agent._mcp.allowing import LIST_RESOURCES, READ_RESOURCE, Allowed
from code_agent._mcp.connection import Listed, Listing, pages
from code_agent._mcp.link import Link
from code_agent.errors import TaskError
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

Callback = Callable[..., Any] | None
Arguments = Mapping[str, Any]


def offer(listings: Mapping[Link, Listing], allowed: Allowed, on_elicitation: Callback) -> list[Tool]:
    tools = [
        _server_tool(link, listed, on_elicitation)
        for link, listing in listings.items()
        for listed in listing.tools
        if allowed(listed.name)
    ]
    with_resources = {link.server.id: link for link, listing in listings.items() if listing.resources}
    for name, make in ((LIST_RESOURCES, _lister), (READ_RESOURCE, _reader)):
        if links := {key: link for key, link in with_resources.items() if allowed(name, f"{key}.{name}")}:
            tools.append(make(links, on_elicitation))
    return tools


def _tool(
    name: str,
    description: str,
    schema: dict[str, Any],
    work: Callable[[Arguments], Awaitable[ToolOutput]],
    *,
    read_only: bool = True,
) -> Tool:
    async def run(arguments: Arguments, context: ToolContext) -> ToolOutput:
        try:
            # A transport that meets such a value ends the connection, which other tasks may share.
            json.dumps(dict(arguments), ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            return ToolOutput(f"The arguments are not valid JSON: {error}.", is_error=True)
        try:
            return await work(arguments)
        except TaskError as error:
            return ToolOutput(error.message, is_error=True)

    return Tool(name, description, schema, run, read_only)


def _server_tool(link: Link, listed: Listed, on_elicitation: Callback) -> Tool:
    async def call(arguments: Arguments) -> ToolOutput:
        result = await link.request(lambda to: to.call_tool(listed.own_name, dict(arguments)), on_elicitation)
        return results.tool_output(result, listed.title)

    return _tool(listed.name, listed.description, listed.schema, call, read_only=listed.read_only)


def _lister(links: dict[str, Link], on_elicitation: Callback) -> Tool:
    async def list_all(arguments: Arguments) -> ToolOutput:
        chosen = [_chosen(links, arguments)] if arguments.get("server") else list(links.values())
        lines, failures = [], []
        for link in chosen:
            try:
                found = await link.request(_resources, on_elicitation)
            except TaskError as error:
                failures.append(error.message)
            else:
                lines += [
                    json.dumps({"server": link.server.id, **each}, ensure_ascii=False) for each in found
                ]
        parts = [*failures, *lines] or ["There are no resources."]
        return results.output(parts, is_error=len(failures) == len(chosen))

    server = {"type": "string", "enum": list(links), "description": "Leave it out to list every server's."}
    description = f"List the resources and URI templates of MCP servers. Read one with {READ_RESOURCE}."
    return _tool(LIST_RESOURCES, description, {"type": "object", "properties": {"server": server}}, list_all)


def _reader(links: dict[str, Link], on_elicitation: Callback) -> Tool:
    async def read(arguments: Arguments) -> ToolOutput:
        link, uri = _chosen(links, arguments), arguments.get("uri")
        if not uri or not isinstance(uri, str):
            raise TaskError("mcp", "Give the resource's uri, as a string.")
        result = await link.request(lambda to: to.read_resource(uri), on_elicitation)
        return results.output(map(results.resource, result.contents), title=uri)

    properties = {"server": {"type": "string", "enum": list(links)}, "uri": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["server", "uri"]}
    return _tool(READ_RESOURCE, "Read a resource of an MCP server by its URI.", schema, read)


def _chosen(links: dict[str, Link], arguments: Arguments) -> Link:
    if link := links.get(str(arguments.get("server"))):
        return link
    raise TaskError("mcp", f"Give a server that has resources: {', '.join(links)}.")


async def _resources(client: Client) -> list[dict[str, Any]]:
    found: list[types.Resource | types.ResourceTemplate] = []
    found += [each for page in await pages(client, client.list_resources) for each in page.resources]
    try:
        found += [
            each
            for page in await pages(client, client.list_resource_templates)
            for each in page.resource_templates
        ]
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
    shown = {"uri", "uri_template", "name", "description", "mime_type"}
    return [each.model_dump(mode="json", include=shown, exclude_none=True) for each in found]
