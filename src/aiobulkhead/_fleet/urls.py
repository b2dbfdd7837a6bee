"""A client made from a URL, whose password must appear in no error."""

from urllib.parse import parse_qs, urlsplit

import redis

# Seconds. A request that is never answered holds a thread for this long. The URL may override it.
SOCKET_TIMEOUT = 5


def client_for(url: str) -> redis.Redis:
    """It connects at its first command."""
    if not isinstance(url, str):
        raise TypeError(
            f"url must be a str, not a {type(url).__name__}; pass a client to SharedLimit(...)"
        )
    if (client := _parse(url)) is None:
        raise ValueError(
            "url must be like redis://[[user]:password@]host[:port][/db], rediss://... or"
            " unix://..., with only redis-py's options in its query, and with any of / ? # @"
            " in the password percent-encoded (it is not shown, since it may hold a password)"
        )
    return client


def password_of(client: object) -> str | None:
    pool = getattr(client, "connection_pool", None)  # a Cluster client has none
    password = None if pool is None else pool.connection_kwargs.get("password")
    return password if isinstance(password, str) else None


def _parse(url: str) -> redis.Redis | None:
    """None for a bad URL. The parsers' own errors quote parts of it, so they are dropped."""
    try:
        parts = urlsplit(url)
        # An unescaped / ? or # in a password would make its first half pass for the host.
        after_host = [parts.path, parts.fragment, *parse_qs(parts.query, keep_blank_values=True)]
        if parts.scheme != "unix" and "@" in "".join(after_host):
            return None
        client: redis.Redis = redis.Redis.from_url(
            url, socket_timeout=SOCKET_TIMEOUT, socket_connect_timeout=SOCKET_TIMEOUT
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # which checks the options, with no I/O
    except (TypeError, ValueError, redis.RedisError):
        return None
    return client
