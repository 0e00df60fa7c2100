"""Finds the commands in a shell line."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from code_agent.permissions import misreadings

Words = tuple[str | None, ...]
"""A command. None stands for a word that is known only when it runs, such as `$x` or `*.py`."""

MAX_LINE = 100_000
"""A longer line counts as one that cannot be parsed."""
MAX_SECONDS = 1.0
"""So does one that takes more CPU time: the grammar is quadratic on broken lines, and `eval`s multiply."""

_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_WRAPPERS = frozenset(
    "env sudo doas command builtin exec time nice ionice nohup setsid stdbuf timeout xargs flock watch "  # noqa: SIM905
    "busybox chronic coproc !".split()
)
_WRAPPER_REACH = 16
"""How many words of a wrapper's own may come before the command that it runs."""
_PLAIN = frozenset(
    "program list pipeline subshell compound_statement negated_command command command_name word number "  # noqa: SIM905
    "string string_content raw_string concatenation command_substitution simple_expansion variable_name "
    "special_variable_name comment redirected_statement file_redirect file_descriptor heredoc_redirect "
    "heredoc_start heredoc_body heredoc_content heredoc_end herestring_redirect".split()
)
_HARMLESS_REDIRECT = re.compile(rb"\d*(>&\s*\d+|(&?>>?|<)\s*/dev/null)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(slots=True)
class CommandLine:
    """What a line runs, as far as its text tells."""

    commands: list[Words] = field(default_factory=list)
    """Its parts: a rule that approves the line has to match each of them."""
    wrapped: list[Words] = field(default_factory=list)
    """What those may start in turn, as in `sudo rm`: a rule that forbids looks at these too."""
    parsed: bool = True
    plain: bool = True
    """Whether it only runs its commands: no assignment, function, loop or redirection to a file."""
    deadline: float = field(
        default_factory=lambda: time.thread_time() + MAX_SECONDS, compare=False, repr=False
    )


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())


def parse(text: str) -> CommandLine:
    line = CommandLine()
    _read(text, line, depth=0)
    line.plain &= line.parsed
    return line


def program(words: Words) -> str | None:
    return words[0] and words[0].rpartition("/")[2]


def _read(text: str, line: CommandLine, depth: int) -> None:
    if depth > 4 or len(text) > MAX_LINE or time.thread_time() > line.deadline:
        line.parsed = False
        return
    # Bash joins a word across a continued line, and takes control characters as text; the grammar does not.
    joined = re.sub(r"(?<=[^\s\\])\\\n(?=\S)", "", text, flags=re.ASCII)
    line.plain &= joined == text and not _CONTROL.search(text)
    data = joined.encode(errors="replace")
    if (root := _tree(data, line.deadline)) is None:
        line.parsed = False
        return
    line.parsed &= not misreadings.in_text(root, text.encode(errors="replace"), data)
    root, data = _with_ends(root, data, line.deadline)
    line.parsed &= not (root.has_error or misreadings.in_blanks(root, data))
    late: dict[int, list[Node]] = {}
    for node in _walk(root):
        line.plain &= node.type in _PLAIN
        line.parsed &= not misreadings.in_node(node, data)
        if node.type == "redirected_statement":
            line.parsed &= _note_late_words(node, data, late)
        elif node.type == "command":
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            parts += late.get(node.id, [])
            while parts and misreadings.is_tail(parts[0], data):
                del parts[0]
                # What follows was read as arguments, even another assignment.
                line.parsed &= not (parts and b"=" in (parts[0].text or b""))
            _add(tuple(map(_word, parts)), line, depth)
        elif node.type in ("declaration_command", "unset_command"):
            line.commands.append((node.children[0].type, *map(_word, node.named_children)))
        elif node.type == "file_redirect":
            line.plain &= bool(_HARMLESS_REDIRECT.fullmatch(node.text or b""))
        elif node.type == "heredoc_redirect":
            _check_heredoc(node, line)


def _tree(source: bytes, deadline: float) -> Node | None:
    parser = Parser(_bash())
    try:
        # It heeds `progress_callback` only if the text comes from a function.
        tree = parser.parse(
            lambda start, _: source[start : start + 4096],
            progress_callback=lambda *_: time.thread_time() > deadline,
        )
    except ValueError:
        return None
    return tree.root_node


def _with_ends(root: Node, source: bytes, deadline: float) -> tuple[Node, bytes]:
    """Put a `;` where the grammar missed the end of a command. Only its first miss can be trusted."""
    while b"\n" in source and not root.has_error and time.thread_time() < deadline:
        if not (ends := [end for node in _walk(root) if (end := misreadings.missed_end(node, source))]):
            break
        mended = source[: min(ends)] + b";" + source[min(ends) :]
        if (tree := _tree(mended, deadline)) is None or tree.has_error:
            break
        root, source = tree, mended
    return root, source


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(node.named_children))


def _note_late_words(statement: Node, source: bytes, late: dict[int, list[Node]]) -> bool:
    """The grammar hands the `push` of `git >log push` to the redirection. False if it cannot go back."""
    words: list[Node] = []
    for redirect in statement.children_by_field_name("redirect"):
        rest = redirect.children_by_field_name("destination")[1:]
        words += (word for word in rest if not misreadings.is_tail(word, source))
        words += redirect.children_by_field_name("argument")
    owner = statement.child_by_field_name("body")
    while owner and owner.type in ("list", "pipeline", "negated_command"):
        owner = owner.named_children[-1]
    if owner:
        late[owner.id] = words
    return not words or bool(owner and owner.type == "command")


def _check_heredoc(redirect: Node, line: CommandLine) -> None:
    parts = {child.type: child.text or b"" for child in redirect.children}
    start, body = parts.get("heredoc_start", b""), parts.get("heredoc_body", b"")
    quoted = bool(re.search(rb"['\"\\]", start))
    if not quoted and re.search(rb"`|\$[(\[{]", body):
        line.plain = False
        # The grammar misses backquotes here, and some `$(` at the start of a line.
        found = sum(node.type == "command_substitution" for node in _walk(redirect))
        line.parsed &= b"`" not in body and body.count(b"$(") <= found
    # It also ends the text at a line that only starts with the mark, or runs past an oddly quoted one.
    mark = re.sub(rb"['\"\\]", b"", start)
    line.parsed &= mark not in body.split(b"\n")
    line.plain &= bool(re.fullmatch(rb"(['\"]?)\w+\1", start)) and (not body or body.endswith(b"\n"))


def _word(node: Node) -> str | None:
    text = (node.text or b"").decode(errors="replace")
    match node.type:
        case "word" | "number" | "variable_name":
            dynamic = text != "{}" and re.search(r"[*?\[{]", re.sub(r"\\.", "", text))
            return None if dynamic else re.sub(r"\\(.)", r"\1", text)
        case "raw_string":
            return text[1:-1]
        case "ansi_c_string" if "\\" not in text:
            return text[2:-1]
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return re.sub(r'\\([$`"\\])|\\\n', lambda escape: escape[1] or "", text[1:-1])
        case "concatenation" | "command_name":
            parts = [_word(child) for child in node.children]
            return None if None in parts else "".join(map(str, parts))
    return None


def _add(words: Words, line: CommandLine, depth: int) -> None:
    match words:
        case () | ("cat",):  # a bare `cat` only passes on a here-document, as in commit messages
            line.wrapped.extend([words] if words else [])
        case ("sh" | "bash", "-c", str(script)):
            line.wrapped.append(words)
            _read(script, line, depth + 1)
        case ("env", str(first), *_) if re.fullmatch(r"\w[\w.-]*", first) and first != "env":
            line.wrapped.append(words)
            _add(words[1:], line, depth)
        case _:
            line.commands.append(words)
            _unwrap(words, line, depth)


def _unwrap(words: Words, line: CommandLine, depth: int) -> None:
    starts: list[int] = []
    if program(words) in _WRAPPERS:
        # Which word starts the command depends on the wrapper's options, so each one may.
        starts = list(range(1, min(len(words), _WRAPPER_REACH)))
        first = next((at for at in starts if not re.match(r"-|\d|\w+=", words[at] or "?")), None)
        starts = [at for at in starts if words[at] or at == first]
    elif program(words) == "find":
        starts = [at + 1 for at, word in enumerate(words[:-1]) if word in ("-exec", "-execdir", "-ok")]
    inner = [words[at:] for at in starts[:_WRAPPER_REACH]]
    line.wrapped += inner
    for each in (words, *inner):
        if (script := _script(each)) is None:
            continue
        if None in script:
            line.wrapped.append((None,))
            continue
        nested = CommandLine(deadline=line.deadline)
        _read(" ".join(map(str, script)), nested, depth + 1)
        line.wrapped += nested.commands + nested.wrapped
        line.parsed &= nested.parsed


def _script(words: Words) -> Words | None:
    """The text that `eval` or `sh -c` runs."""
    if program(words) == "eval":
        return words[1:]
    if program(words) in _SHELLS:
        for at, word in enumerate(words):
            if word and "c" in word and re.fullmatch(r"-[a-z]+", word):
                return tuple(each for each in words[at + 1 :] if not (each or "").startswith("-"))[:1]
    return None
