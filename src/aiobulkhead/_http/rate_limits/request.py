"""What a request shows of whose quota it spends, and of how much."""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from ..._outcomes.evidence import estimate_tokens
from .headers import Unit, printable

# Tokens that a reply is presumed to have until the quota shows. Its limit is often 20 times more.
USUAL_OUTPUT = 256

_KEY_HEADERS = (
    "authorization",
    "api-key",
    "x-api-key",
    "x-goog-api-key",
    "x-shopify-access-token",
    "private-token",
    "openai-organization",
    "openai-project",
)
_KEY_IN_QUERY = re.compile(r"[?&](?:api_?key|access_token)=([^&]*)", re.IGNORECASE)
# These parts of AWS's and OAuth 1's credentials differ in every request.
_SIGNATURE = re.compile(r"(?:signature|signedheaders|oauth_nonce|oauth_timestamp)=[^,]*", re.I)
_SALT = secrets.token_bytes(16)  # so that a label cannot be used to test a guess at a key

_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,200})"')
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/?]{1,200})")
_OUTPUT_LIMIT = re.compile(rb'"max_(?:completion_|output_)?tokens"\s*:\s*(\d{1,9})')


def key_digest(target: str, headers: Mapping[str, str]) -> str:
    """Stands for the request's credentials, which are not kept. Empty if it has none."""
    values = [headers.get(name, "") for name in _KEY_HEADERS] + _KEY_IN_QUERY.findall(target)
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
    """One request's size, and when it passed each stage."""

    prompt: float = 0
    output_limit: float = 0
    sent: float = math.inf
    answered: bool = False
    refused: bool = False
    ended: float = math.inf

    @classmethod
    def of(cls, body: bytes) -> "Request":
        limit = _OUTPUT_LIMIT.search(body)
        return cls(estimate_tokens(body), int(limit[1]) if limit else 0)

    def weight(self, unit: Unit) -> float:
        """What it would cost by the provider's own rule. A budget learns how far off that is."""
        match unit:
            case Unit.REQUESTS:
                return 1
            case Unit.TOKENS:
                return max(1, self.prompt, self.output_limit)
            case Unit.TOKENS_SUMMED:
                return max(1, self.prompt + self.output_limit)
            case Unit.INPUT_TOKENS:
                return max(1, self.prompt)
            case Unit.OUTPUT_TOKENS:
                return min(self.output_limit or USUAL_OUTPUT, USUAL_OUTPUT)
