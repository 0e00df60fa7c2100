"""Puts Chat Completions' tool calls together from their fragments, however a server cuts them."""

import json
from contextlib import suppress

from code_agent_native.plain import values
from code_agent_native.reply import Json, Part, Reply, arguments_text, checked_text


def receive_call(fragment: Json, reply: Reply) -> None:
    function = fragment.get("function") or {}
    index, call_id = fragment.get("index"), str(fragment.get("id") or "")
    name, arguments = checked_text(function.get("name") or ""), arguments_text(function.get("arguments"))
    call = reply.slots.get(index) if index is not None else None
    if call is None and (index is None or not (name or call_id)):
        calls = reply.calls
        named = (each for each in calls if call_id and each.call_id == call_id)
        call = next(named, calls[-1] if calls else None)
    if (
        call
        and name
        and not call.pieces
        and any(each.startswith(call.name + name) for each in reply.offered)
        and call_id in ("", call.call_id)
    ):
        call.name = name = call.name + name  # The name comes a token at a time.
    if call is None or _starts_another(call, call_id, name, arguments):
        call = reply.call()
    elif arguments.startswith("{") and len(call.pieces) == 1 and call.pieces[0] == "{}":
        call.pieces.clear()  # The real arguments, after a placeholder.
    elif arguments.startswith("{") and is_whole(call) and arguments in ("{}", call.text):
        arguments = ""  # The placeholder comes last, or the whole call comes again.
    if index is not None:
        reply.slots[index] = call
    call.call_id, call.name = call.call_id or call_id, call.name or name
    if arguments:
        call.pieces.append(arguments)
    # Gemini refuses the next request unless its signature comes back. Proxies move it to the second place.
    google = (fragment.get("extra_content") or {}).get("google") or fragment.get("provider_specific_fields")
    if google and (signature := google.get("thought_signature")):
        call.extra["provider_data"] = {"thought_signature": checked_text(signature)}


def _starts_another(call: Part, call_id: str, name: str, arguments: str) -> bool:
    """Whether a fragment is a new call: some servers give all calls one index, or repeat the name in each."""
    if not (name and call.name):
        return False
    if name != call.name:
        return True
    if call_id and call.call_id and call_id != call.call_id:
        return is_whole(call) if call.pieces else not arguments
    if not (arguments.startswith("{") and is_whole(call)):
        return False
    return call.text != "{}" and not (call_id and arguments == call.text)


def is_whole(call: Part) -> bool:
    if not (call.pieces and call.pieces[-1].rstrip().endswith("}")):
        return False
    return _is_json(call.text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def finish_calls(reply: Reply) -> None:
    reply.parts = [
        each for part in reply.parts for each in (_mended(part, reply) if part.kind == "call" else [part])
    ]


def _mended(call: Part, reply: Reply) -> list[Part]:
    if not (call.name or call.pieces):
        return []
    # gpt-oss's own marks, which some parsers leave in.
    if (bare := call.name.partition("<|")[0].removeprefix("functions.").strip()) in reply.offered:
        call.name = bare
    if is_whole(call) or not call.pieces:
        return [call]
    last = call.pieces[-1]
    if len(call.pieces) > 1 and all(map(last.startswith, call.pieces)) and _is_json(last):
        call.pieces = [last]  # Each fragment held all the arguments so far.
    with suppress(ValueError, RecursionError):
        found: list[object] = [*values(call.text)]
        if len(found) == 1 and isinstance(found[0], str):
            call.pieces = [found[0]]  # encoded twice
        elif found == [None]:
            call.pieces = []
        elif len(found) > 1 and all(isinstance(each, dict) for each in found):
            # Several calls of one tool run together, or the same arguments again in full.
            call.pieces, *others = ([text] for text in dict.fromkeys(map(json.dumps, found)))
            return [call, *(Part("call", pieces, name=call.name) for pieces in others)]
    return [call]
