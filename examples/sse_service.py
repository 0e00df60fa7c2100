"""A FastAPI service that streams a task's events, and cancels the task if its client leaves.

    pip install fastapi uvicorn && python sse_service.py [PORT]
    curl -N localhost:8000/tasks --json '{"prompt": "Explain this folder"}'

It has no login, so it listens on loopback only.
"""

import sys
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.sse import EventSourceResponse, ServerSentEvent

from code_agent import ConfigError, Task, create_agent, event_json

agent = create_agent(max_concurrency=4, timeout=600)


@asynccontextmanager
async def lifespan(app):
    async with agent:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])


async def started(prompt: Annotated[str, Body(embed=True)]):
    """The request's task. FastAPI resumes this once the response has ended, for whatever reason."""
    try:
        task = await agent.run(prompt)
    except ConfigError as error:
        raise HTTPException(400, str(error)) from error
    try:
        yield task
    finally:
        result = await task.cancel()  # a task that has ended keeps its Result
        print(task.id, result.status, flush=True)


@app.post("/tasks", response_class=EventSourceResponse)
async def stream(task: Annotated[Task, Depends(started)]):
    async for event in task.stream:
        yield ServerSentEvent(
            event=event.type, id=str(event.seq), raw_data=event_json().dump_json(event).decode()
        )


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
