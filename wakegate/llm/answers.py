"""Finding a chat model's answer in what it wrote."""

import json
import re
from typing import Any

from wakegate.llm.errors import Unreadable

_TAG = r"(?:think|thinking|thought|reasoning)"
_THOUGHTS = re.compile(rf"\A.*</{_TAG}>", re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(rf"<{_TAG}>", re.IGNORECASE)
_OBJECT = re.compile(r'\{\s*["}]')
_DECODER = json.JSONDecoder(strict=False)


def without_thoughts(text: str) -> str:
    """Some servers leave the opening tag out, so everything up to the last closing one goes."""
    if text.lstrip().startswith("{") and _is_one_object(text.strip()):
        return text.strip()
    rest = _THOUGHTS.sub("", text)
    if _OPEN_THOUGHT.search(rest):
        raise Unreadable("the answer was cut off while the model was thinking")
    if not rest.strip():
        raise Unreadable("the answer is empty")
    return rest.strip()


def last_object(text: str, key: str | None = None) -> dict[str, Any]:
    """The last JSON object that has `key`, fenced or among prose. An unfinished one voids those before."""
    found, position = None, 0
    while start := _OBJECT.search(text, position):
        try:
            candidate, position = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            found, position = None, max(error.pos, start.end())
        except (ValueError, RecursionError):
            raise Unreadable("the answer's JSON is too deep, or holds too long a number") from None
        else:
            if key is None or key in candidate:
                found = candidate
    if found is None:
        wanted = f' with "{key}"' if key else ""
        raise Unreadable(f"the answer holds no JSON object{wanted}: {text[:120]!r}")
    return dict(found)


def _is_one_object(text: str) -> bool:
    try:
        return _DECODER.raw_decode(text)[1] == len(text)
    except (ValueError, RecursionError):
        return False
