"""How real servers and clients say "overloaded", and what only looks like it."""

from collections.abc import Callable
from enum import Enum, auto

from .._types import Outcome
from .evidence import Evidence
from .prompt_cache import estimate_uncached_tokens


class Meaning(Enum):
    NEVER_RETRY = auto()  # a refusal that would be repeated however long the caller waited
    FAILED = auto()  # a failure, though its status or its class suggests something else
    OVERLOADED = auto()


OVERLOAD_STATUSES = frozenset({429, 503, 504, 529})

_GRPC_OVERLOADS = frozenset({"resource_exhausted", "unavailable", "deadline_exceeded"})
# How gRPC's implementations word RESOURCE_EXHAUSTED when it is about one call's size.
_GRPC_TOO_LARGE = (
    "larger than max",  # C, Python, Go, Node
    "message too large",  # Go, Java
    "exceeds maximum size",  # Java
    "exceeds the maximum configured message size",  # .NET
    "decompresses to a size larger than",  # Node
    "metadata size exceeds",  # C, Python
)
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
_POSTGRES_FULL = ("too many clients", "too many connections", "connection slots are reserved")
# idle_in_transaction_session_timeout and idle_session_timeout
_POSTGRES_IDLE_TIMEOUTS = frozenset({"25p03", "57p05"})
_TOKEN_LIMIT_HEADERS = (
    "x-ratelimit-limit-tokens",
    "anthropic-ratelimit-input-tokens-limit",
)


def names_a_timeout(class_names: tuple[str, ...]) -> bool:
    """Few libraries subclass `TimeoutError`, but all except trio put the word in the name."""
    return any("Timeout" in name or name == "TooSlowError" for name in class_names)


def _larger_than_token_quota(evidence: Evidence) -> bool:
    stated = (evidence.headers.get(name, "") for name in _TOKEN_LIMIT_HEADERS)
    limits = (float(text) for text in stated if text.isdecimal())
    return any(0 < limit < estimate_uncached_tokens(evidence.sent) for limit in limits)


# The first rule that matches decides. If none does, the HTTP status decides.
RULES: dict[Meaning, dict[str, Callable[[Evidence], bool]]] = {
    Meaning.NEVER_RETRY: {
        "the server forbids a retry": lambda e: e.headers.get("x-should-retry") == "false",
        "OpenAI: the account is empty": lambda e: e.status == 429 and e.says("insufficient_quota"),
        "Anthropic: the spend limit is reached": lambda e: (
            e.status == 429 and e.says("enforced_spend_limit_reached")
        ),
        "a request is larger than the whole token quota": lambda e: (
            e.status == 429 and (e.says("request too large") or _larger_than_token_quota(e))
        ),
        "gRPC: a message is larger than the channel allows": lambda e: (
            e.code == "resource_exhausted" and e.says(*_GRPC_TOO_LARGE)
        ),
    },
    Meaning.FAILED: {
        "urllib3: a refused connection or unknown host, whose class derives from its timeout": (
            lambda e: "NewConnectionError" in e.types
        ),
        "urllib3: a Timeout object that was misused": lambda e: "TimeoutStateError" in e.types,
        "PostgreSQL: the client left its session idle": lambda e: e.code in _POSTGRES_IDLE_TIMEOUTS,
        "Anthropic: an error inside a stream, of a type that stands for no status": lambda e: (
            e.status == 200 and "APIStatusError" in e.types
        ),
        "aiohttp: a reply that is not HTTP, to which it gives status 400": lambda e: (
            "HttpProcessingError" in e.cause_types
        ),
        "aiohttp: a 200 that is not the JSON asked for": lambda e: (
            e.status == 200 and "ContentTypeError" in e.types
        ),
    },
    Meaning.OVERLOADED: {
        "gRPC: an overload code": lambda e: "RpcError" in e.types and e.code in _GRPC_OVERLOADS,
        "botocore: a throttle": lambda e: e.code in _AWS_THROTTLES,
        "botocore: a 503 inside an event stream, where it has no status": lambda e: (
            "EventStreamError" in e.types and e.code == "serviceunavailableexception"
        ),
        "PostgreSQL: too many connections": lambda e: e.code == "53300",
        "psycopg: too many connections, for which libpq gives no SQLSTATE": lambda e: (
            "OperationalError" in e.types and e.says(*_POSTGRES_FULL)
        ),
        "PostgreSQL: a statement timeout, which shares its code with a cancel": lambda e: (
            e.code == "57014" and not e.says("user request")
        ),
        "PostgreSQL: a transaction timeout": lambda e: e.code == "25p04",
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
        "a timeout": lambda e: not e.status and names_a_timeout(e.types),
    },
}


def meaning_of(evidence: Evidence) -> Meaning | None:
    for meaning, rules in RULES.items():
        if any(matches(evidence) for matches in rules.values()):
            return meaning
    return None


def outcome_of_status(status: int) -> Outcome:
    if status in OVERLOAD_STATUSES:
        return Outcome.OVERLOAD
    return Outcome.FAILURE if 500 <= status <= 599 else Outcome.SUCCESS


def outcome_of_evidence(evidence: Evidence) -> Outcome:
    by_status = outcome_of_status(evidence.status) if evidence.status else Outcome.FAILURE
    match meaning_of(evidence):
        case Meaning.OVERLOADED:
            return Outcome.OVERLOAD
        case Meaning.FAILED:
            return Outcome.FAILURE
        # Servers also forbid the retry of a plain 4xx, which stays a success.
        case Meaning.NEVER_RETRY if by_status is Outcome.OVERLOAD or evidence.status == 200:
            return Outcome.FAILURE
    return by_status
