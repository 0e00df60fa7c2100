"""Check what a task needs on this machine, and say how to fix what is missing. It calls no model."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from code_agent.cli import exits
from code_agent.cli.advice import in_flags
from code_agent.cli.ui.screen import Screen
from code_agent.errors import CodeAgentError

Finding = tuple[Literal["ok", "warn", "FAIL"], str, str]
"""How it stands, what was checked, and what was found or is to be done."""

_STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", type=Path, help="check this file in place of your own")
    parser.add_argument(
        "--check", action="store_true", help="run the core of the conformance suite on your binaries instead"
    )


def main(args: argparse.Namespace) -> int:
    screen, code = Screen(sys.stdout), exits.DONE
    if args.check:
        from code_agent.cli.checkup import check

        return exits.DONE if check(args.config, screen) else exits.FAILED
    for findings in (_programs(), _agents(args.config)):
        for state, subject, text in findings:
            text = text.replace("\n", "\n" + " " * 15)
            screen.show([(f"{state:<6}", _STYLES[state]), (f"{subject:<8} ", "bold"), (f"{text}\n", "")])
            code = exits.FAILED if state == "FAIL" else code
    return code


def _programs() -> Iterator[Finding]:
    from code_agent._sandbox.machine import sandbox_support

    yield "ok", "version", f"{_versions('code-agent-sdk')}, on Python {sys.version.split()[0]}"
    if git := _program("git"):
        yield "ok", "git", git
    else:
        yield "FAIL", "git", "Diffs need git; install it (apt-get install git)."
    if ripgrep := _program("rg"):
        yield "ok", "ripgrep", ripgrep
    else:
        yield "warn", "ripgrep", "Grep falls back to git grep; install it (apt-get install ripgrep)."
    support = sandbox_support()
    if support.wrap:
        yield "ok", "sandbox", f"works, with {support.detail}"
    else:
        otherwise = "Until then each command needs approval, or --sandbox external inside a container."
        yield "warn", "sandbox", f"{support.detail}\n{otherwise}"


def _agents(config: Path | None) -> Iterator[Finding]:
    from code_agent.adapter.choices import user_config
    from code_agent.adapter.registry import adapter_names
    from code_agent.cli.choice import choose, standing
    from code_agent.permissions.policy import Policy

    try:
        config = config or user_config()
        default = choose(config, None)
        Policy("auto", standing(default).rules, [Path.cwd()])  # reads the rules
    except CodeAgentError as error:
        yield "FAIL", "config", in_flags(error)
        config, default = None, choose(None, None)
    else:
        yield "ok", "config", str(config or "none; to set defaults, write ~/.config/code-agent/config.toml")
    ready, broken = [], []
    for name in adapter_names():
        try:
            agent = choose(config, name)
        except CodeAgentError as error:
            yield "warn", name, in_flags(error)
            broken.append(name)
            continue
        # A chain may hold one adapter twice, with two accounts.
        for adapter, merged in zip(agent.adapters, agent.merged_defaults(), strict=True):
            lines = []
            try:
                adapter.installed()
                lines.append(_versions(*adapter.capabilities.packages) or "installed")
                if binary := getattr(adapter, "binary", None):
                    lines.append(f"runs {binary}; `code-agent doctor --check` tests it")
                credentials = adapter.credentials(merged.options)
            except CodeAgentError as error:
                broken.append(name)
                yield "warn", name, "\n".join([*lines, in_flags(error)])
            else:
                server = f", for {_origin(credentials.base_url)}" if credentials.base_url else ""
                yield "ok", name, "\n".join([*lines, f"credentials from {credentials.source}{server}"])
        if name not in broken:
            ready.append(name)
    chain = [adapter.name for adapter in default.adapters]
    if not (unready := [name for name in chain if name in broken]):
        yield "ok", "default", f"`code-agent run` uses {', then '.join(chain)}"
    elif ready:
        yield "FAIL", "default", f"{unready[0]} is not ready; fix it as above, or pass --adapter {ready[0]}."
    else:
        yield "FAIL", "default", "No adapter is ready; fix one as above. `code-agent demo` needs no key."


def _versions(*packages: str) -> str:
    from importlib.metadata import distributions

    found = {name: next(iter(distributions(name=name)), None) for name in packages}
    return ", ".join(f"{name} {it.version if it else 'missing'}" for name, it in found.items())


def _program(name: str) -> str | None:
    import subprocess

    from code_agent._system.programs import find_program

    if not (path := find_program(name)):
        return None
    try:
        output = subprocess.check_output([path, "--version"], text=True, errors="replace", timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.partition("\n")[0] + f", at {path}"


def _origin(url: str) -> str:
    """The scheme and the host, since any other part of a URL may hold a secret."""
    import re

    # An @ after the host may be the end of a password that holds a slash.
    found = re.fullmatch(r"(https?://)(?:[^/?#]*@)?([\w.:\[\]-]+)(?:[/?#][^@]*)?", url.strip())
    return found[1] + found[2] if found else "a base URL that is not shown"
