"""Refuse, before it is parsed, TOML that is no model and would cost minutes or gigabytes.

tomllib takes time and memory as the square of the parts of a dotted key, about a kilobyte for each
table, and memory for each digit of a number. Every pattern here takes linear time.
"""

import re

from widelimit.kernels.model.layers.arguments import MAX_NESTING
from widelimit.kernels.support.errors import InputError

MAX_KEY_PARTS = 1 + 2 * MAX_NESTING  # [[layers.branches.layers]] takes two more for each level
MAX_KEYS = 300_000  # each part of a dotted key counts
MAX_WORD = 1000  # characters in a number, or in a key without quotes

# A string that is never closed runs to the end, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: [^"\\]+ | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^']+ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]+ | \\. )*+ "?
    | ' [^'\n]* '?
    | (?P<comment> \# [^\n]* )
    """,
    re.VERBOSE | re.DOTALL,
)
_LONG_KEY = re.compile(rf"\.(?:[\w \t-]++\.){{{MAX_KEY_PARTS - 1}}}")
_LONG_WORD = re.compile(rf"\b\w{{{MAX_WORD + 1}}}")
_KEY_OR_HEADER = re.compile(
    r"(?:^|[{,])[\w \t.-]++=|^[ \t]*+\[\[?[\w \t.-]++\]\]?[ \t\r]*+$", re.MULTILINE
)


def require_within_limits(text: str) -> None:
    """Raise an InputError if the TOML has too many keys, or too long a key or number."""
    bare = _STRING_OR_COMMENT.sub(lambda found: "" if found["comment"] else "s", text)
    if _LONG_KEY.search(bare):
        raise InputError(f"a dotted key has over {MAX_KEY_PARTS} parts, the limit")
    if _LONG_WORD.search(bare):
        raise InputError(f"a number or a key has over {MAX_WORD:,} characters, the limit")
    keys = 0
    for key in _KEY_OR_HEADER.finditer(bare):
        keys += 1 + key[0].count(".")
        if keys > MAX_KEYS:
            raise InputError(
                f"it has over {MAX_KEYS:,} keys, the limit for TOML. Use a repeat, or JSON"
            )
