"""Where tree-sitter's grammar reads a line otherwise than bash, and reports no error."""

import re
from itertools import pairwise

from tree_sitter import Node

_TEXTS = frozenset(
    "word string string_content raw_string ansi_c_string comment regex heredoc_body heredoc_content".split()  # noqa: SIM905
)
_QUOTED = ("string_content", "raw_string", "heredoc_body", "heredoc_content")
_INNER_KEYWORDS = (b"then", b"elif", b"else", b"do")
_HASH = re.compile(rb"(?<![^\s;&|()`'\"])#")


def in_text(root: Node, text: bytes, joined: bytes) -> bool:
    """A backslash next to a comment or in a here-document. `joined` is the text that the grammar gets."""
    if re.search(rb"(?m)^\\$|\\[ \t]#", text) or (joined != text and b"<<" in text):
        return True
    continued = re.finditer(rb"(?m)^.*\\$", text)
    hashes = (each for line in continued for each in _HASH.finditer(text, *line.span()))
    # A quoted `#` can start a comment only in a script for `eval` or `sh`, which is read in its turn,
    # unless joining has taken its backslash.
    owners = (root.descendant_for_byte_range(*each.span()) if joined == text else None for each in hashes)
    return any(not node or node.type not in _QUOTED for node in owners)


def missed_end(node: Node, source: bytes) -> int | None:
    """Where a command ends, if it has taken in the next line, as it can after `a | b | c`."""
    if node.type in ("command", "file_redirect"):
        for left, right in pairwise(part for part in node.children if part.type != "comment"):
            if re.match(rb"[ \t]*\n|[ \t]+#", source[left.end_byte : right.start_byte]):
                return left.end_byte
    return None


def is_tail(word: Node, source: bytes) -> bool:
    """Whether this is the rest of the word before: it breaks `$a/$b.txt` after the second `$`."""
    return word.start_byte > 0 and bool(re.match(rb"\$\w", source[word.start_byte - 1 : word.end_byte]))


def in_blanks(root: Node, source: bytes) -> bool:
    """It passes over a CR, and an escaped blank that starts a word. For bash they are text."""
    blanks = (each for each in re.finditer(rb"\\.|[\r\v\f]", source) if each[0][-1:].isspace())
    owners = (root.descendant_for_byte_range(*each.span()) for each in blanks)
    return any(not node or node.type not in _TEXTS for node in owners)


def in_node(node: Node, source: bytes) -> bool:
    start, end = node.byte_range
    match node.type:
        case "word" | "regex" | "extglob_pattern":  # it takes a substitution or a new line for text
            return bool(re.search(rb"(?<!\\)(`|\$\(|\n)", source[start:end]))
        case "command_name":  # after `!` or `time`, it takes `if` and `for` for programs
            return source[start:end] in _INNER_KEYWORDS
        case "command_substitution" if node.children[0].type == "`":  # escapes nest further commands
            return b"\\" in source[start:end]
        case "ansi_c_string":  # it reads on past an escaped backslash
            return b"\\\\'" in source[start : end - 1]
        case "compound_statement" if node.children[0].type == "{":  # `{}` is a program's name
            return not source[start + 1 : start + 2].isspace()
        case "variable_assignment" | "simple_expansion" | "translated_string" | "concatenation":
            # It reads on past the blank in `x=$ rm`.
            return any(left.end_byte != right.start_byte for left, right in pairwise(node.children))
        case "heredoc_redirect":  # after `<<E |`, it takes the text's first line for a command
            return _starts_late(node, source)
        case "command" | "file_redirect" | "herestring_redirect":
            return any(_misplaced(right, left, source) for left, right in pairwise(node.children))
    return False


def _starts_late(heredoc: Node, source: bytes) -> bool:
    end = max(part.end_byte for part in heredoc.children if part.type not in ("heredoc_body", "heredoc_end"))
    breaks = re.compile(rb"(?<!\\)\n").finditer(source, heredoc.start_byte, end)
    owners = (heredoc.descendant_for_byte_range(*each.span()) for each in breaks)
    return any(not node or node.type not in ("string", *_QUOTED) for node in owners)


def _misplaced(part: Node, before: Node, source: bytes) -> bool:
    gap = source[before.end_byte : part.start_byte]
    if part.type == "command_name":
        return not gap and not is_tail(part, source)  # it ends the assignment early in `x=}\& rm`
    # After `==` or `=~`, it takes the rest of the line, or the next one, for an argument.
    runs_on = part.type == "regex" and bool(re.search(rb"[\s;&|]", source[part.start_byte : part.end_byte]))
    return runs_on or b"\n" in gap.replace(b"\\\n", b"")
