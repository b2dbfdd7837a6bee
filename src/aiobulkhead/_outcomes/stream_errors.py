"""The errors that LLM APIs report inside a stream, after they have already sent status 200.

Each is given the HTTP status that it would have had before the stream began, so that one set of
rules serves both.
"""

from typing import Any

_STATUS_BY_NAME = {
    # OpenAI and Azure
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "insufficient_quota": 429,
    "slow_down": 429,
    "server_error": 500,
    "server_overloaded": 503,
    "server_is_overloaded": 503,
    # Anthropic
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
    # Amazon Bedrock, as the anthropic SDK passes them on
    "throttlingexception": 429,
    "serviceunavailableexception": 503,
    # Gateways and self-hosted servers give the status itself, as a number or a string.
    **{str(status): status for status in (429, *range(500, 600))},
}


def error_in_event(name: str, data: object) -> dict[str, Any] | None:
    """The error object of an event with this name and this parsed data, if it reports one.

    Only the places where an API reports its own error are looked at. The same words anywhere
    deeper belong to the model's output, to a tool's result or to the caller's echoed request.
    """
    if not isinstance(data, dict):
        return None
    match data:
        case {"error": dict(error)}:  # Chat Completions, Anthropic, Azure's Responses
            return error
        case {"type": "response.failed", "response": {"error": dict(error)}}:  # Responses
            return error
        case {"object": "thread.run", "last_error": dict(error)}:  # Assistants
            return error
    # The event may itself be the error object, as in OpenAI's Responses.
    return data if name == "error" or str(data.get("type")).endswith("error") else None


def status_of_error(error: dict[str, Any]) -> int:
    """The HTTP status that an error object stands for, or 0 for one that is not listed."""
    # The code comes first because it is the more specific: its type may be just "server_error".
    names = (str(error.get(field)).lower() for field in ("code", "type"))
    return next((_STATUS_BY_NAME[name] for name in names if name in _STATUS_BY_NAME), 0)
