"""List, read and delete the stored sessions. With no action, it lists them."""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from code_agent.cli import exits
from code_agent.cli.arguments import age, count, filled
from code_agent.cli.ui.screen import Screen, Span, escaped, note

if TYPE_CHECKING:
    from code_agent.sessions.catalog import Sessions
    from code_agent.sessions.records import Message, Session

_ID = "an id, a unique prefix, or last for this folder's latest"
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    made = []
    for name, action, text in (
        ("list", _list, "list the sessions, newest first"),
        ("show", _show, "print a session's transcript"),
        ("delete", _delete, "delete sessions; their changes stay on disk"),
        ("prune", _prune, "delete the sessions that have not been used for a time"),
    ):
        # Suppressed, or an action's default would overwrite a flag that came before the action.
        made.append(actions.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS))
        made[-1].set_defaults(action=action)
    listing, show, delete, prune = made
    for each in (parser, *made):
        each.add_argument("--json", action="store_true", help="print one JSON object a line")
    for each in (parser, listing):
        each.add_argument("--repo", metavar="DIR", type=filled, help="list only this folder's")
        each.add_argument("--limit", metavar="N", type=count, help="list only the newest N")
    show.add_argument("id", metavar="SESSION", type=filled, help=_ID)
    delete.add_argument("ids", metavar="SESSION", nargs="+", type=filled, help=_ID)
    prune.add_argument("--older-than", metavar="AGE", type=age, required=True, help="such as 12h or 30d")


def main(args: argparse.Namespace) -> int:
    from code_agent.cli.stored import with_sessions
    from code_agent.errors import ConfigError

    if args.action is not _list and (args.repo or args.limit):
        raise ConfigError("--repo and --limit only narrow the list; leave them out.")
    screen = Screen(sys.stdout, colour=not args.json)
    with_sessions(lambda sessions: args.action(sessions, args, screen))
    return exits.DONE


async def _list(sessions: "Sessions", args: argparse.Namespace, screen: Screen) -> None:
    found = await sessions.list(args.repo, args.limit)
    if args.json:
        screen.show(_json(each.to_json()) for each in found)
    elif found:
        screen.show(span for each in found for span in _row(each, short=True))
    else:
        note("There are no sessions.")


async def _show(sessions: "Sessions", args: argparse.Namespace, screen: Screen) -> None:
    from code_agent.cli.stored import find

    session = await find(sessions, args.id)
    messages = await sessions.messages(session.id)
    if args.json:
        screen.show(_json(each.to_json()) for each in messages)
    else:
        screen.show([*_row(session, short=False), *(span for each in messages for span in _entry(each))])


async def _delete(sessions: "Sessions", args: argparse.Namespace, screen: Screen) -> None:
    from code_agent.cli.stored import find

    # All are found first, so that a mistake in one deletes none.
    for id in dict.fromkeys([(await find(sessions, name)).id for name in args.ids]):
        await sessions.delete(id)
        screen.show([_deleted(id, args)])


async def _prune(sessions: "Sessions", args: argparse.Namespace, screen: Screen) -> None:
    deleted = await sessions.prune(args.older_than)
    screen.show(_deleted(id, args) for id in deleted)
    if not deleted:
        note("No idle session is that old.")


def _json(data: object) -> Span:
    return f"{json.dumps(data)}\n", ""


def _deleted(id: str, args: argparse.Namespace) -> Span:
    return _json({"id": id}) if args.json else (f"deleted {id}\n", "")


def _row(session: "Session", *, short: bool) -> Iterator[Span]:
    yield f"{session.id[:8] if short and _UUID.fullmatch(session.id) else session.id:<8}  ", "bold"
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(session.updated))
    yield escaped(f"{when}  {session.adapter:<6}  {session.repo_path}  "), "dim"
    yield escaped(f"[{session.label}] {session.title}" if session.label else session.title) + "\n", ""


def _entry(message: "Message") -> Iterator[Span]:
    from code_agent.cli.ui.transcript import diff_style

    if message.role == "patch":  # its diffs have been shown
        return
    about = message.adapter if message.role == "assistant" else message.name or message.path or ""
    remarks = {
        "(failed)": message.is_error,
        "(in a sub-agent)": message.parent_call_id,
        f"(images: {len(message.images)})": message.images,
    }
    words = [message.role.replace("_", " "), about, *(text for text, holds in remarks.items() if holds)]
    yield escaped(" ".join(filter(None, words))) + "\n", "bold blue"
    text = message.text if message.input is None else json.dumps(dict(message.input), ensure_ascii=False)
    for line in text.splitlines():
        yield from [("  | ", "dim"), (line, diff_style(line) if message.role == "diff" else ""), ("\n", "")]
