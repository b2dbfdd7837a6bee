"""How real servers and clients say "overloaded", and what only looks like it."""

from collections.abc import Callable
from enum import Enum, auto

from .evidence import Evidence, estimate_tokens


class Meaning(Enum):
    OVERLOADED = auto()
    HOPELESS = auto()  # a refusal that no wait will mend
    BROKEN = auto()  # it went wrong, whatever its status says


OVERLOAD_STATUSES = frozenset({429, 503, 504, 529})

_GRPC_OVERLOADS = frozenset({"resource_exhausted", "unavailable", "deadline_exceeded"})
# The codes that botocore itself treats as throttling. Many come with status 400.
_AWS_THROTTLES = frozenset(
    {
        "bandwidthlimitexceeded",
        "ec2throttledexception",
        "limitexceededexception",
        "priorrequestnotcomplete",
        "provisionedthroughputexceededexception",
        "requestlimitexceeded",
        "requestthrottled",
        "requestthrottledexception",
        "slowdown",
        "throttledexception",
        "throttling",
        "throttlingexception",
        "toomanyrequestsexception",
        "transactioninprogressexception",
    }
)
_NO_CONNECTION_LEFT = ("too many clients", "too many connections", "connection slots are reserved")
_TOKEN_LIMITS = (
    "x-ratelimit-limit-tokens",
    "anthropic-ratelimit-input-tokens-limit",
)


def _larger_than_token_quota(e: Evidence) -> bool:
    limits = (e.headers.get(name, "") for name in _TOKEN_LIMITS)
    return any(text.isdecimal() and 0 < float(text) < estimate_tokens(e.sent) for text in limits)


# The first row that matches decides. With none, the HTTP status does.
RULES: dict[Meaning, dict[str, Callable[[Evidence], bool]]] = {
    Meaning.HOPELESS: {
        "the server forbids a retry": lambda e: e.headers.get("x-should-retry") == "false",
        "OpenAI: the account is empty": lambda e: e.status == 429 and e.says("insufficient_quota"),
        "Anthropic: the spend limit is reached": lambda e: (
            e.status == 429 and e.says("enforced_spend_limit_reached")
        ),
        "a request is larger than the whole token quota": lambda e: (
            e.status == 429 and (e.says("request too large") or _larger_than_token_quota(e))
        ),
        "gRPC: a message is larger than the channel allows": lambda e: (
            e.code == "resource_exhausted" and e.says("larger than max")
        ),
    },
    Meaning.OVERLOADED: {
        "gRPC: an overload code": lambda e: "RpcError" in e.types and e.code in _GRPC_OVERLOADS,
        "botocore: a throttle": lambda e: e.code in _AWS_THROTTLES,
        "PostgreSQL: too many connections": lambda e: e.code == "53300",
        "psycopg: the same while connecting, when libpq gives no SQLSTATE": lambda e: (
            "OperationalError" in e.types and e.says(*_NO_CONNECTION_LEFT)
        ),
        "PostgreSQL: a statement timeout, which shares its code with a cancel": lambda e: (
            e.code == "57014" and not e.says("user request")
        ),
        "Redis, Valkey: at maxclients": lambda e: (
            "ConnectionError" in e.types and e.says("max number of clients")
        ),
        "GitHub: a 403 for a rate limit": lambda e: (
            e.status == 403
            and (
                e.headers.get("x-ratelimit-remaining") == "0"
                or "retry-after" in e.headers
                or e.says("rate limit")
            )
        ),
        "Anthropic: an overload inside a stream": lambda e: (
            e.status == 200 and e.says("overloaded_error", "rate_limit_error")
        ),
        "a timeout: few subclass TimeoutError, but all are named for it": lambda e: (
            not e.status and any("Timeout" in name for name in e.types)
        ),
    },
    Meaning.BROKEN: {
        "Anthropic: another error inside a stream": lambda e: (
            e.status == 200 and "APIStatusError" in e.types
        ),
        "aiohttp: a reply that is not HTTP, to which it gives status 400": lambda e: (
            "HttpProcessingError" in e.cause_types
        ),
        "aiohttp: a 200 that is not the JSON asked for": lambda e: (
            e.status == 200 and "ContentTypeError" in e.types
        ),
    },
}


def meaning_of(evidence: Evidence) -> Meaning | None:
    for meaning, rows in RULES.items():
        if any(matches(evidence) for matches in rows.values()):
            return meaning
    return None
