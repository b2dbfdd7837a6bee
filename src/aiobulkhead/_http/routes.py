"""A request's default kind: its method, and its path with the ids collapsed."""

import re
from functools import lru_cache

from .._checks import whole

ID = "{}"
LONGEST_PATH = 512  # characters that are looked at
DEEPEST = 8  # segments that are kept
# Distinct words under one prefix before they are taken for names. With fewer, a wide API's routes
# share a kind; with more, a crawl makes more kinds before it is noticed.
MOST_WORDS = 24
REGULAR = 5  # uses that let a word keep its kind when those beside it turn out to be names

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"})
_WORD = r"(?:[A-Za-z][a-z]{0,17}(?:[A-Z][a-z]{1,17}){0,3})"  # orders, getUser
_NAME = re.compile(
    rf"""
    [._$]? {_WORD} (?: -{_WORD} | (?:[._]{_WORD}){{0,2}} )  # three words with hyphens are a slug
    | [vV] \d{{1,2}} (?: \.\d | (?:alpha|beta)\d? )?
    | oauth2
    """,
    re.VERBOSE | re.ASCII,
)
_LONGEST_NAME = 32
# What follows an id and says what is done with it: 42.json, model-3:predict.
_SUFFIX = re.compile(rf"(?:\.(?:json|xml|html|csv|pdf|png|jpg|gif|svg|js|css|zip)|:{_WORD})\Z")


def route_kind(method: str, path: str) -> str:
    """`GET /users/{}` for `GET /users/42`. A segment is an id unless it reads as a word or two."""
    return _route_kind(method, path[:LONGEST_PATH])


@lru_cache(maxsize=1024)
def _route_kind(method: str, path: str) -> str:
    method = method.upper()
    segments = [segment for segment in path.partition("?")[0].split("/") if segment]
    route = "/".join(map(_collapse, segments[:DEEPEST]))
    return f"{method if method in _METHODS else 'OTHER'} /{route}"


def _collapse(segment: str) -> str:
    if len(segment) <= _LONGEST_NAME and _NAME.fullmatch(segment):
        return segment
    suffix = _SUFFIX.search(segment[-_LONGEST_NAME:])
    return ID + suffix[0] if suffix else ID


class Routes:
    """`route_kind`, which also learns the ids that read as words (`/users/alice`) by their number.

    It remembers `size` words and kinds over all scopes (hosts), and then starts again. Threads
    need no lock: a race can only miscount a word.
    """

    def __init__(self, size: int = 10_000) -> None:
        self._size, self._room = whole("size", size), size
        self._words: dict[tuple[str, str], dict[str, int]] = {}  # uses, by scope and prefix
        self._crowded: set[tuple[str, str]] = set()
        self._settled: set[tuple[str, str]] = set()  # by scope, the kinds whose words are regular

    def kind(self, method: str, path: str, scope: str = "") -> str:
        kind = route_kind(method, path)
        if (scope, kind) in self._settled:
            return kind
        method, _, route = kind.partition(" /")
        prefix, regular = "", True
        for word in route.split("/"):
            if word != ID and (uses := self._count((scope, prefix), word)) < REGULAR:
                word, regular = word if uses else ID, False
            prefix += "/" + word
        if regular:
            self._take_room()
            self._settled.add((scope, kind))
        return f"{method} {prefix}"

    def _count(self, place: tuple[str, str], word: str) -> int:
        """The word's uses so far, or 0 if it is an id."""
        words = self._words.get(place)
        if words is not None and word in words:
            words[word] += 1
            return words[word]
        if place in self._crowded:
            return 0
        if words is not None and len(words) >= MOST_WORDS:
            self._words[place] = {w: n for w, n in words.copy().items() if n >= REGULAR}
            self._crowded.add(place)
            return 0
        self._take_room()
        self._words.setdefault(place, {})[word] = 1
        return 1

    def _take_room(self) -> None:
        if self._room <= 0:
            self._words, self._crowded, self._settled, self._room = {}, set(), set(), self._size
        self._room -= 1
