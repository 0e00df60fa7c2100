"""`python -m code_agent`."""

from code_agent.cli import program

if __name__ == "__main__":
    raise SystemExit(program())
