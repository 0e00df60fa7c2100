"""`python -m code_agent`."""

from code_agent.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
