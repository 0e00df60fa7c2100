"""Where tree-sitter's grammar reads a line otherwise than bash, and reports no error."""

import re
from itertools import pairwise

from tree_sitter import Node

_TEXTS = frozenset(
    "word string string_content raw_string ansi_c_string comment regex heredoc_body heredoc_content".split()  # noqa: SIM905
)
_INNER_KEYWORDS = (b"then", b"elif", b"else", b"do")


def in_text(text: str, joined: str) -> bool:
    """A backslash next to a comment or in a here-document. `joined` is the text that the grammar gets."""
    continued = (each for each in text.split("\n") if each.endswith("\\"))
    return (
        any(re.search(r"^\\$|(^|[\s;&|()`'\"])#", each) for each in continued)
        or bool(re.search(r"\\[ \t]#", text))
        or (joined != text and "<<" in text)
    )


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
        case "command" | "file_redirect" | "herestring_redirect":
            return any(_misplaced(right, left, source) for left, right in pairwise(node.children))
    return False


def _misplaced(part: Node, before: Node, source: bytes) -> bool:
    gap = source[before.end_byte : part.start_byte]
    if part.type == "command_name":
        return not gap  # it ends the assignment early in `x=}\& rm`
    # After `==` or `=~`, it takes the rest of the line, or the next one, for an argument.
    runs_on = part.type == "regex" and bool(re.search(rb"[\s;&|]", source[part.start_byte : part.end_byte]))
    return runs_on or b"\n" in gap.replace(b"\\\n", b"")
