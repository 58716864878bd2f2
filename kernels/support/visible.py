"""Users' text, made safe to show."""

import re

# Controls but tab and line feed, marks that reorder or break a line, and what XML or UTF-8 lacks.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def visible(text: str) -> str:
    r"""With the characters that a terminal would obey, or an SVG cannot hold, spelled as \x1b."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
