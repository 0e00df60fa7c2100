"""Codex takes over in mid-task if Claude Code is out of credit, rate-limited or down. It needs both keys."""

from code_agent import create_agent


def report(event):
    if event.type == "error":
        print("Error:", event.code)
    elif event.type == "status" and event.phase == "switching":
        print("Switching to", event.detail)


result = create_agent(["claude", "codex"]).prompt_sync("Add a NOTES.md and a TODO.md", on_event=report)
result.raise_for_status()
print(f"Finished on {result.adapter}:", [file.path for file in result.files])
