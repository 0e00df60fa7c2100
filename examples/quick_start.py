"""Run one task in the current folder, stream its text, and print the change.

Set ANTHROPIC_API_KEY or OPENAI_API_KEY, then: python quick_start.py
"""

import asyncio

from code_agent import create_agent


async def main():
    agent = create_agent()  # the first adapter that has credentials
    task = await agent.run("Add a health check function, in health.py")
    async for event in task.stream:
        if event.type == "token":
            print(event.content, end="", flush=True)
    result = await agent.wait_for_completion(task.id)
    result.raise_for_status()
    print(f"\n{result.diff}{result.usage.total_tokens} tokens on {result.adapter}")


asyncio.run(main())
