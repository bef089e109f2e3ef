"""What a tool printed, as people paste it from a terminal into a message."""

import re
import textwrap

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUOTING = re.compile(r"(?m)^(> ?)+")
_FENCED = re.compile(r"(?ms)^[ \t]*(`{3,}|~{3,})[^\n`]*\n(.*?)^[ \t]*\1")


def unquoted(text: str) -> str:
    """Return text with plain line ends and spaces, and without colours or the marks of a quotation."""
    return _QUOTING.sub("", _COLOUR.sub("", "\n".join(text.splitlines()))).replace("\xa0", " ")


def pasted(text: str) -> str:
    """As `unquoted`, but only what lies within Markdown fences if there are any, and without its indentation."""
    plain = unquoted(text)
    blocks = [block for _, block in _FENCED.findall(plain)]
    return "\n".join(map(textwrap.dedent, blocks or [plain]))
