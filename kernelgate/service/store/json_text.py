"""JSON columns as text that both databases can parse, since queries pick keys out of them."""

import json
import re
from typing import Any

from kernelgate.service.store.columns import storable

# JSON has no words for these, so they are written as numbers in spellings that Python never uses.
_SPELLINGS = {"NaN": "0.0e0000", "Infinity": "1.0e0308", "-Infinity": "-1.0e0308"}
_MEANINGS = {spelling: float(word) for word, spelling in _SPELLINGS.items()}
_STRING = r'"(?:[^"\\]|\\.)*"'


def dumps(value: object, *, ensure_ascii: bool = True) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    if "NaN" in text or "Infinity" in text:
        return re.sub(f"{_STRING}|NaN|-?Infinity", lambda token: _SPELLINGS.get(token[0], token[0]), text)
    return text


def dumps_for_postgres(value: object) -> str:
    """It would store an escaped NUL or half a surrogate pair, and then fail every query on that document."""
    text = dumps(value, ensure_ascii=False)
    if r"\u0000" in text:
        text = re.sub(r"\\u0000|\\.", lambda escape: "\0" if escape[0] == r"\u0000" else escape[0], text)
    return storable(text)


def loads(text: str | bytes) -> Any:
    text = text.decode() if isinstance(text, bytes) else text
    if ".0e0" in text:
        return json.loads(text, parse_float=lambda number: _MEANINGS.get(number) or float(number))
    return json.loads(text)
