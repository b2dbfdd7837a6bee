"""How much of a prompt is sure to count against a quota, when the request asks for caching.

Anthropic does not count input that it reads from its cache. A request marks where the cacheable
part ends with `cache_control`, and whether that part is in the cache only the server knows.
"""

import json
from collections.abc import Iterator
from typing import Any

from .evidence import estimate_tokens

# As `json.dumps` writes it. The same words in a prompt's text have their quotes escaped.
_BREAKPOINT = b'"cache_control": {'


def estimate_uncached_tokens(body: bytes) -> float:
    """The size of the prompt after its last cache breakpoint; of all of it, if it has none."""
    if b'"cache_control"' not in body:
        return estimate_tokens(body)
    try:
        request = json.loads(body)
        if request.get("cache_control"):  # at the top level, it marks the end of the prompt
            return 0
        blocks = [json.dumps(block, ensure_ascii=False).encode() for block in _blocks(request)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return 0  # a request of another shape, of which any part might be cached
    uncached = 0.0
    for block in blocks:
        uncached = 0 if _BREAKPOINT in block else uncached + estimate_tokens(block)
    return uncached


def _blocks(request: dict[str, Any]) -> Iterator[object]:
    """The prompt's parts in the order in which they are cached, whatever their order as JSON."""
    contents = [message["content"] for message in request["messages"]]
    for part in (request.get("tools"), request.get("system"), *contents):
        yield from part if isinstance(part, list) else [part]
