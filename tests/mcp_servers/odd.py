"""A stdio MCP server written by hand, for what the SDKs' servers will not do. Arguments name its quirks."""

import json
import os
import signal
import subprocess
import sys
import time

quirks = set(sys.argv[1:])
names = ["echo", "grow", "where", "raw", "detach", "refuse", "deafen", "huge"]
names += [f"tool{number}" for number in range(192)] if "many" in quirks else []
schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    text = arguments.get("text", "")
    if name == "raw":
        return arguments
    if name == "grow":
        names.append("grown")
        send(method="notifications/tools/list_changed")
    elif name == "where":
        text = json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ), "argv": sys.argv})
    elif name == "detach":
        text = str(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    elif name == "refuse":
        raise ValueError(f"bad token {os.environ.get('TOKEN')}")
    elif name == "deafen":
        time.sleep(60)
    elif text == "half":
        text = "cut \ud83d"
    elif name == "huge":
        text = "x" * arguments["size"]
    return {"content": [{"type": "text", "text": text}]}


def answer(method, params):
    if method == "initialize":
        if "modern" in quirks:
            raise LookupError
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "odd", "version": "1"},
        }
    if method == "server/discover":
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    if method == "tools/list":
        start = 3 if params.get("cursor") == "" else int(params.get("cursor") or 0)
        end = start + (50 if "many" in quirks else 3)
        shape = {} if "shapeless" in quirks else schema
        page = {"tools": [{"name": name, "inputSchema": shape} for name in names[start:end]]}
        if "endless" in quirks:
            return {**page, "nextCursor": "0"}
        if "blank" in quirks and (end == 3 if "modern" in quirks else end >= len(names)):
            return {**page, "nextCursor": ""}
        return {**page, "nextCursor": str(end)} if end < len(names) else page
    return call(params["name"], params.get("arguments", {}))


if "stubborn" in quirks:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("A banner where only JSON belongs", flush=True)
extra = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if "modern" in quirks else {}
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        try:
            send(id=request["id"], result=answer(request["method"], request.get("params", {})) | extra)
        except LookupError:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
        except ValueError as error:
            send(id=request["id"], error={"code": -32000, "message": str(error)})
if "stubborn" in quirks:
    time.sleep(60)
