"""The default kind of a request."""

import random
import string
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiobulkhead._http.routes import MOST_WORDS, Routes, route_kind


@pytest.mark.parametrize(
    "identifier",
    [
        "42",
        "-7",
        str(uuid.UUID(int=2**100 + 12345)),
        "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
        "a1b2c3d",
        "how-to-boil-rice",
        "post-17",
        "cus_NffrFeUfNV2Hib",
        "01ARZ3NDEKTSV4RRFFQ69G5FAV",
        "dQwXwWgXcQ",
        "2027-01-15",
        "ada@example.com",
        "caf%C3%A9",
        "東京",
        "x" * 40,
    ],
)
def test_id_is_collapsed(identifier):
    assert route_kind("GET", f"/users/{identifier}/orders") == "GET /users/{}/orders"


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/v1/chat/completions",
        "/v1beta/fine_tuning/jobs",
        "/api/chat.postMessage",
        "/oauth2/token",
        "/.well-known/openid-configuration",
        "/_search",
    ],
)
def test_words_are_kept(path):
    assert route_kind("POST", path) == Routes().kind("POST", path) == f"POST {path}"


@pytest.mark.parametrize(
    ("method", "path", "kind"),
    [
        ("get", "//users/1/?page=2", "GET /users/{}"),
        ("GET", "", "GET /"),
        ("GET", "/orders/17.json", "GET /orders/{}.json"),
        ("POST", "/models/small-2.5:predict", "POST /models/{}:predict"),
        ("MADE-UP", "/a", "OTHER /a"),
    ],
)
def test_other_spellings(method, path, kind):
    assert route_kind(method, path) == kind


@given(st.text(), st.text(), st.integers(1, 1000))
def test_kind_is_short_printable_ascii_whatever_comes(method, path, repeats):
    kind = route_kind(method, path * repeats)
    assert len(kind) < 300 and kind.isascii() and kind.isprintable()


def names(count):
    letters = random.Random(1)
    return ["".join(letters.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


def test_ids_that_read_as_words_are_found_by_their_number():
    routes = Routes()
    for _ in range(10):
        routes.kind("GET", "/users/me/repos")
    kinds = {routes.kind("GET", f"/users/{name}/repos") for name in names(1000)}
    assert len(kinds) == MOST_WORDS and "GET /users/{}/repos" in kinds
    assert routes.kind("GET", "/users/me/repos") == "GET /users/me/repos"
    assert routes.kind("GET", "/users/ada", "another host") == "GET /users/ada"


def test_words_that_are_remembered_are_bounded():
    routes = Routes(size=100)
    for name in names(1000):
        routes.kind("GET", f"/{name}/{name}", scope=name)
        routes.kind("GET", "/1", scope=name)
    assert sum(map(len, routes._words.values())) + len(routes._settled) <= 100
