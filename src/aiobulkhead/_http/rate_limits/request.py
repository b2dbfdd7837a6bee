"""What a request shows of whose quota it spends, and of how much."""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..._outcomes.evidence import estimate_tokens
from ..._outcomes.quota_headers import Unit, printable
from ..credentials import KEY_HEADERS, KEY_PARAMETERS

# Tokens that a reply is presumed to have until the quota shows. Its limit is often 20 times more.
USUAL_OUTPUT = 256

_KEY_IN_QUERY = re.compile(rf"[?&](?:{'|'.join(KEY_PARAMETERS)})=([^&]*)", re.IGNORECASE)
# These parts of AWS's and OAuth 1's credentials differ in every request.
_SIGNATURE = re.compile(r"(?:signature|signedheaders|oauth_nonce|oauth_timestamp)=[^,]*", re.I)
_SALT = secrets.token_bytes(16)  # so that a label cannot be used to test a guess at a key

_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,200})"')
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/?]{1,200})")
_OUTPUT_LIMIT = re.compile(rb'"max_(?:completion_|output_)?tokens"\s*:\s*(\d{1,9})')


def key_digest(target: str, headers: Mapping[str, str]) -> str:
    """Stands for the request's credentials, which are not kept. Empty if it has none."""
    values = [headers.get(name, "") for name in KEY_HEADERS] + _KEY_IN_QUERY.findall(target)
    if not any(values):
        return ""
    text = _SIGNATURE.sub("", repr(values))
    return hashlib.blake2b(text.encode(), key=_SALT, digest_size=12).hexdigest()


def model_of(target: str, body: bytes) -> str:
    if deployment := _DEPLOYMENT.match(target):
        return printable(deployment[1])
    return printable(model[1].decode(errors="replace")) if (model := _MODEL.search(body)) else ""


@dataclass(slots=True, eq=False)
class Request:
    """One request's size, and how far it has got."""

    body: bytes = b""  # until it has been measured, or has ended
    sent: float = math.inf
    serial: int = 0  # requests sent to its host before it
    crowd: int = 0  # the most requests that were in flight when it was sent or answered
    answered: bool = False
    refused: bool = False
    ended: float = math.inf
    _size: tuple[float, float] | None = field(default=None, init=False)

    def weight(self, unit: Unit) -> float:
        """What it would cost by the provider's own rule. A budget learns how far off that is."""
        if unit is Unit.REQUESTS:
            return 1
        prompt, output_limit = self._size or self._measure()
        match unit:
            case Unit.TOKENS:
                return max(1, prompt, output_limit)
            case Unit.TOKENS_SUMMED:
                return max(1, prompt + output_limit)
            case Unit.INPUT_TOKENS:
                return max(1, prompt)
            case Unit.OUTPUT_TOKENS:
                return min(output_limit or USUAL_OUTPUT, USUAL_OUTPUT)

    def _measure(self) -> tuple[float, float]:
        """Only a quota of tokens needs this, and it reads the whole body."""
        limit = _OUTPUT_LIMIT.search(self.body)
        self._size = estimate_tokens(self.body), int(limit[1]) if limit else 0
        self.body = b""
        return self._size


def estimated_tokens(body: bytes) -> float:
    """What most providers charge a request on arrival: its prompt or its output limit, if more."""
    return Request(body).weight(Unit.TOKENS)
