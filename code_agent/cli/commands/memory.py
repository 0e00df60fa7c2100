"""List, add, search, forget and organise a repo's notes. With no action, it lists them."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import age, count, filled
from code_agent.cli.ui.screen import Screen, Span, escaped, note

if TYPE_CHECKING:
    from code_agent._features.memory.notes import Note
    from code_agent._features.memory.store import Memory

_TYPES = "user, feedback, project or reference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list, type=None, stale=False, limit=10, older_than=None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    made = []
    for name, action, text in (
        ("list", _list, "list the notes, newest first"),
        ("add", _add, "save a note"),
        ("search", _search, "list the notes that match, best first"),
        ("forget", _forget, "delete notes for good"),
        ("organise", _organise, "merge duplicates, and set stale notes aside"),
    ):
        # Suppressed, or an action's default would overwrite a flag that came before the action.
        made.append(actions.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS))
        made[-1].set_defaults(action=action)
    listing, add, search, forget, organise = made
    for each in (parser, *made):
        each.add_argument("--json", action="store_true", help="print one JSON object a line")
        each.add_argument("--repo", metavar="DIR", type=filled, help="the repo; this folder's by default")
    for each in (listing, search):
        each.add_argument("--type", type=filled, help=f"only this type: {_TYPES}")
    listing.add_argument("--stale", action="store_true", help="list those that organise set aside")
    add.add_argument("text", metavar="TEXT")
    add.add_argument("--type", type=filled, help=f"{_TYPES}; project by default")
    search.add_argument("query", metavar="TEXT")
    search.add_argument("--limit", metavar="N", type=count, help="the best N; 10 by default")
    forget.add_argument("ids", metavar="ID", nargs="+", type=count)
    organise.add_argument(
        "--older-than",
        metavar="AGE",
        type=age,
        help="when project and reference notes are stale; 90d by default",
    )


def main(args: argparse.Namespace) -> int:
    import asyncio

    from code_agent._features.memory.store import Memory

    Screen(sys.stdout, colour=not args.json).show(asyncio.run(args.action(Memory(args.repo or "."), args)))
    return exits.DONE


async def _list(memory: "Memory", args: argparse.Namespace) -> list[Span]:
    return _rows(await memory.list(args.type, stale=args.stale), args, "There are no notes.")


async def _add(memory: "Memory", args: argparse.Namespace) -> list[Span]:
    return [*_row(await memory.add(args.text, args.type or "project"), args, "saved")]


async def _search(memory: "Memory", args: argparse.Namespace) -> list[Span]:
    return _rows(await memory.search(args.query, args.type, args.limit), args, "No note matches.")


async def _forget(memory: "Memory", args: argparse.Namespace) -> list[Span]:
    return [span for each in await memory.forget(*args.ids) for span in _row(each, args, "forgot")]


async def _organise(memory: "Memory", args: argparse.Namespace) -> list[Span]:
    done = await (memory.organise() if args.older_than is None else memory.organise(args.older_than))
    rows = [_row(gone, args, f"merged into {kept.id}", merged_into=kept.id) for gone, kept in done.merged]
    rows += [_row(each, args, "set aside", stale=True) for each in done.stale]
    if not rows:
        note("No note is a duplicate or stale.")
    return [span for row in rows for span in row]


def _rows(notes: Sequence["Note"], args: argparse.Namespace, otherwise: str) -> list[Span]:
    if not notes and not args.json:
        note(otherwise)
    return [span for each in notes for span in _row(each, args)]


def _row(saved: "Note", args: argparse.Namespace, done: str = "", **more: object) -> Iterator[Span]:
    if args.json:
        yield json.dumps({name: getattr(saved, name) for name in saved.__slots__} | more) + "\n", ""
        return
    yield f"{done and done + ': '}{saved.id:<4}  ", "bold"
    yield f"{time.strftime('%Y-%m-%d', time.localtime(saved.saved))}  {saved.type:<9}  ", "dim"
    yield escaped(saved.text) + "\n", ""
