"""Read a network from a TOML or JSON file."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from widelimit.kernels.model.network import Network
from widelimit.kernels.model.toml_limits import MAX_WORD, require_within_limits
from widelimit.kernels.support.errors import InputError, shown

MAX_BYTES = 16 * 2**20


def load_model(path: str | os.PathLike[str]) -> Network:
    """The network that a model file describes.

    Args:
        path: A `.toml` file of `[[layers]]` tables, or a `.json` file of `{"layers": [...]}`, of
            at most 16 MiB. Each layer has a `type`, and the arguments of its class as keys.

    Returns:
        The same network as `Network.from_dict` makes from the file's contents.

    Raises:
        InputError: If the file is unreadable or malformed, or its network has no limit. The
            message names the file, and the line or the layer.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a model file; got {shown(path)}")
    try:
        return Network.from_dict(_parse(Path(path)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(path: Path) -> Any:
    language = path.suffix[1:].upper()
    if language not in ("TOML", "JSON"):
        raise InputError("a model file's name must end in .toml or .json")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"the limit for a model file is {MAX_BYTES // 2**20} MiB")
        if language == "JSON":
            return json.loads(content, object_pairs_hook=_without_repeats, parse_int=_integer)
        text = content.decode("utf-8-sig")
        require_within_limits(text)
        return tomllib.loads(text)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the model file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError("its brackets are nested too deeply to be a model") from None
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error}{_found(error.doc[error.pos :])}") from None
    except tomllib.TOMLDecodeError as error:
        rest = _from_place(text, error)
        raise InputError(f"not valid TOML: {error}{_found(rest)}{_advice(error, rest)}") from None
    except ValueError as error:  # such as a null byte in the path
        raise InputError(f"cannot read the model file: {error}") from None


def _from_place(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The rest of the line from the error's place, which only its message gives."""
    place = re.search(r"\(at line (\d+), column (\d+)\)$", str(error))
    if not place:
        return ""
    line, column = map(int, place.groups())
    return text.split("\n")[line - 1][column - 1 :].removesuffix("\r")


def _advice(error: tomllib.TOMLDecodeError, rest: str) -> str:
    """For the slips that the parser's own message leaves obscure."""
    if rest.startswith(("True", "False")):
        return ". Write true and false in lower case"
    is_in_braces = str(error).startswith(("Unclosed inline table", "Invalid initial character"))
    if is_in_braces and not rest:
        return ". A table in braces must stay on one line, but for the lists inside it"
    return ""


def _found(rest: str) -> str:
    """With escapes, since the cause may be invisible, as a no-break space is."""
    return f", where it has {shown(rest[:16])}" if rest else ""


def _integer(digits: str) -> int:
    if len(digits) > MAX_WORD:
        raise InputError(f"a number has over {MAX_WORD:,} characters, the limit")
    return int(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would otherwise keep the last of two values without a word."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"the key {shown(key)} is given twice in one table; keep one")
        table[key] = value
    return table
