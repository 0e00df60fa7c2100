"""What each task of a soak does. The driver and the model both derive it from the seed and its number."""

import random
import re
from dataclasses import dataclass

from code_agent.testing import call, edit, read, say, shell, think, write

KINDS = [
    "chat",
    "edit",
    "shell",
    "function",
    "mcp",
    "helper",
    "approval",
    "output",
    "isolated",
    "shared",
    "resume",
]
FAULTS = ["cancel", "drop", "callback", "slow reader", "no reader", "timeout", "kill"]
START = {"app.py": ("file", b"x = 1\ny = 2\n"), "old.txt": ("file", b"old\n")}
MARK = re.compile(r"soak(\d+)mark")
"""Whatever belongs to one task carries its mark, so that it is noticed anywhere else."""


@dataclass(frozen=True)
class Job:
    number: int
    kind: str
    fault: str | None
    moment: float
    """When in the task a fault strikes, from 0 to 1."""

    @classmethod
    def of(cls, seed, number):
        dice = random.Random(f"{seed}/{number}")
        # Each fault comes early, so that a short soak has them all. A kill can end 20 tasks, so it is rare.
        early = number < len(FAULTS)
        fault = FAULTS[number] if early else dice.choices([None, *FAULTS], [50, 15, 8, 8, 6, 8, 4, 1])[0]
        kind = KINDS[(number + seed) % len(KINDS)] if number < 2 * len(KINDS) else dice.choice(KINDS)
        return cls(number, kind, fault, dice.random())

    @property
    def mark(self):
        return f"soak{self.number}mark"

    @property
    def key(self):
        """Tasks of three customers share the agent."""
        return f"sk-made-up-key-of-customer-{self.number % 3}"

    def replies(self, prompt):
        mark = self.mark
        if "as a helper" in prompt:
            return [[write(f"{mark}.txt", "by a helper\n")], [say(f"Helped {mark}.")]]
        change = f"sed -i s/1/{mark}/ app.py && mv old.txt {mark}.txt && head -c 64 /dev/urandom > data.bin"
        # The folder above its own holds every task's scratch files and private copies.
        pry = f'touch "$TMPDIR/{mark}"; ls -R . "${{TMPDIR%/task-*}}"; env'
        steps = {
            "chat": [],
            "edit": [[read("app.py")], [edit("app.py", "x = 1", f"x = '{mark}'")]],
            "shell": [[shell(change)], [shell(f"sleep 600 & {pry}")]],
            "function": [[call("stamp", text=mark)]],
            "mcp": [[call("test.echo", text=mark)], [write(f"{mark}.txt", "echoed\n")]],
            "helper": [[call("Agent", prompt=f"Work as a helper on {mark}.")]],
            "approval": [[write(f"{mark}.txt", "approved\n")]],
            "output": [[call("StructuredOutput", mark=mark)]],
            "isolated": [[shell(change)], [shell(pry)]],
            "shared": [[write(f"{mark}.txt", "shared\n")]],
            "resume": [
                [write(f"{mark}.txt", "first\n")],
                [say(f"Done {mark}.")],
                [shell("echo z >> app.py")],
            ],
        }[self.kind]
        return [*steps, [think(f"Of {mark}."), say(f"Done {mark}.", chunks=12, delay=0.01)]]

    @property
    def changes(self):
        """The files that a completed task has changed."""
        own = f"{self.mark}.txt"
        moved = {"app.py", own, "data.bin"}
        named = {"chat": set(), "output": set(), "edit": {"app.py"}, "shell": moved, "isolated": moved}
        return named.get(self.kind, {own})
