"""What an endpoint is sent, and what the caller gets to see of it."""

import copy
import dataclasses
import logging
import pickle
import traceback
from base64 import b64encode

import prometheus_client
import pytest

from aiobulkhead import BulkheadFull, BulkheadGroup, Endpoint
from aiobulkhead.prometheus import instrument
from tests.support.http_helpers import Library

SECRET = "s3cr3t"
PREFIX = "https://llm.test/v1"
EAST = Endpoint("https://east.test/openai/v1", headers={"api-key": SECRET}, name="east")


@pytest.fixture(params=["httpx", "httpx2"])
def library(request):
    return Library(request.param)


class Site:
    """A client whose requests all reach `answer`, and are kept in `seen`."""

    def __init__(self, library, endpoints, answer=None, **options):
        self.seen = []

        def handle(request):
            self.seen.append(request)
            return (answer and answer(request)) or library.Response(200)

        endpoints = endpoints if isinstance(endpoints, dict) else {PREFIX: endpoints}
        self.transport = library.Transport(
            library.MockTransport(handle), endpoints=endpoints, **options
        )
        self.client = library.Client(transport=self.transport)

    def get(self, url, **options):
        """Returns the last request that went out."""
        self.response = self.client.get(url, **options)
        return self.seen[-1]


def text_of(request):
    return f"{request.url} {request.url.userinfo} {request.headers.raw} {request.extensions}"


# Prefixes.


@pytest.mark.parametrize(
    "prefix", [PREFIX, "HTTPS://LLM.Test:443/v1/", "https://llm.test:443/v1", f"{PREFIX}//"]
)
@pytest.mark.parametrize("base", ["https://east.test/a/b", "HTTPS://East.test:443/a/b/"])
def test_prefix_is_replaced_however_it_is_written(library, prefix, base):
    site = Site(library, {prefix: [base]})
    for asked in PREFIX, "HTTPS://LLM.TEST:443/v1":
        for rest in "", "/", "/x%2Fy/z?q=a%20b&q=+&r", "?q=1":
            sent = site.get(asked + rest)
            assert str(sent.url) == f"https://east.test/a/b{rest}"
            assert sent.headers.get_list("host") == ["east.test"]


@pytest.mark.parametrize(
    "url",
    [
        "https://llm.test/v10/x",
        "https://llm.test/V1/x",
        "https://llm.test/",
        "http://llm.test/v1/x",
        "https://llm.test:8443/v1/x",
        "https://llm.test.other.test/v1/x",
        "https://llm.test/v1/../admin",
        "https://llm.test/v1/%2e%2E/admin",
        "https://east.test/openai/v1/x",
    ],
)
def test_other_requests_go_as_they_are_through_their_hosts_bulkhead(library, url):
    site = Site(library, [EAST])
    assert site.get(url) is site.response.request
    admitted = {name for name, member in site.transport.group.items() if member.stats().admitted}
    assert len(admitted) == 1
    assert "east" not in admitted


@pytest.mark.parametrize("query", ["file=a/../b", "file=a%2F..%2Fb", "file=a/.."])
def test_dots_in_a_query_do_not_take_a_request_out_of_its_prefix(library, query):
    assert Site(library, [EAST]).get(f"{PREFIX}/x?{query}").url == f"{EAST.url}/x?{query}"


def test_key_is_not_sent_above_its_endpoints_path_from_a_prefix_that_has_none(library):
    site = Site(library, {"https://llm.test": [EAST], "http://orders": ["http://one.test"]})
    assert SECRET not in text_of(site.get("https://llm.test/%2e%2e/other"))
    assert site.get("http://orders/a%2F..%2Fb").url == "http://one.test/a%2F..%2Fb"


def test_longest_of_nested_prefixes_wins(library):
    lists = {"http://a.test": ["http://root.test:81"], "http://a.test/x/y": ["http://[::1]:82"]}
    site = Site(library, lists | {"http://a.test/x": ["http://bücher.test/ü"]})
    assert site.get("http://a.test").url == "http://root.test:81/"
    assert site.get("http://a.test/x/y").headers["host"] == "[::1]:82"
    assert site.get("http://a.test/x/yz").url == "http://xn--bcher-kva.test/%C3%BC/yz"


def test_method_body_and_other_headers_are_passed_on(library):
    site = Site(library, [EAST])
    site.client.put(f"{PREFIX}/a", content=b"whole", headers=[("x-a", "1"), ("X-A", b"\xff")])
    site.client.post(f"{PREFIX}/a", content=iter([b"in ", b"parts"]))
    assert [(r.method, r.content) for r in site.seen] == [("PUT", b"whole"), ("POST", b"in parts")]
    assert {(b"x-a", b"1"), (b"X-A", b"\xff")} <= set(site.seen[0].headers.raw)
    assert site.seen[0].extensions["timeout"]["read"] == 5


# Credentials.

OWN = {"Authorization": "mine", "X-Api-Key": "mine", "API-KEY": "mine", "Cookie": "a=mine"}
OWN |= {"OpenAI-Organization": "mine", "x-goog-api-key": "mine"}


@pytest.mark.parametrize("headers", [{}, {"Api-Key": SECRET}])
def test_endpoint_with_headers_gets_none_of_the_requests_credentials(library, headers):
    site = Site(library, [Endpoint("https://east.test", headers=headers)])
    query = "api_key=mine&q=1&ApiKey=mine&access%5Ftoken=mine"
    sent = site.get(f"https://me:mine@llm.test/v1/x?{query}", headers=OWN)
    assert "mine" not in text_of(sent)
    assert "authorization" not in sent.headers
    assert sent.url == "https://east.test/x?q=1"
    assert sent.headers.get("api-key") == headers.get("Api-Key")


@pytest.mark.parametrize("replica", ["https://east.test", Endpoint("https://east.test")])
def test_replica_gets_the_requests_own_credentials(library, replica):
    sent = Site(library, [replica]).get(f"{PREFIX}/x?api_key=mine", headers=OWN)
    assert {name: sent.headers[name] for name in OWN} == OWN
    assert sent.url.params["api_key"] == "mine"


def test_query_and_password_in_an_endpoints_url_are_sent(library):
    site = Site(library, [f"https://us%40er:{SECRET}@east.test/v2?version=2&key={SECRET}"])
    sent = site.get(f"{PREFIX}/x?version=1&q=1", headers=OWN)
    assert sent.url == f"https://east.test/v2/x?q=1&version=2&key={SECRET}"
    basic = b64encode(f"us@er:{SECRET}".encode()).decode()
    assert sent.headers.get_list("authorization") == [f"Basic {basic}"]


def test_each_of_several_keys_goes_to_its_own_endpoint_only(library):
    names = {"a": "authorization", "b": "x-custom", "c": "api-key"}
    site = Site(library, [Endpoint(f"http://{h}.test", headers={n: h}) for h, n in names.items()])
    request = site.client.build_request("GET", f"{PREFIX}/x")
    before = text_of(request)
    for _ in range(60):
        site.client.send(request)
    assert text_of(request) == before
    assert {sent.url.host[0] for sent in site.seen} == set(names)
    for sent in site.seen:
        host = sent.url.host[0]
        assert {n: sent.headers[n] for n in names.values() if n in sent.headers} == {
            names[host]: host
        }


def test_sni_hostname_is_for_replicas_only_and_target_is_forwarded(library):
    extensions = {"sni_hostname": "llm.test", "target": b"/v1/a^b?api_key=mine"}
    keyed = Site(library, [EAST]).get(f"{PREFIX}/x", extensions=extensions).extensions
    assert (keyed.get("sni_hostname"), keyed["target"]) == (None, b"/openai/v1/a^b")
    site = Site(library, ["https://10.0.0.1"])
    assert site.get(f"{PREFIX}/x", extensions=extensions).extensions["sni_hostname"] == "llm.test"
    with pytest.raises(ValueError, match="'target' extension"):
        site.get(f"{PREFIX}/x", extensions={"target": b"https://other.test/"})
    assert site.transport.group["https://10.0.0.1"].stats().admitted == 1


def test_cookie_that_one_account_sets_reaches_no_other_endpoint(library):
    def answer(request):
        return library.Response(200, headers={"Set-Cookie": f"{request.url.host}=1; Path=/"})

    site = Site(library, [EAST, "https://replica.test"], answer)
    for _ in range(30):
        site.get(f"{PREFIX}/x")
    assert site.get("https://llm.test/other").headers["cookie"] == "replica.test=1"
    assert {sent.headers.get("cookie") for sent in site.seen if sent.url.host == "east.test"} == {
        None
    }


# Redirects.

KEYED_URL = Endpoint(f"https://east.test/{SECRET}/v1?key={SECRET}", headers={"api-key": SECRET})


@pytest.mark.parametrize(
    ("location", "followed_to"),
    [
        ("https://other.test/a?b=1#c", "https://other.test/a?b=1#c"),
        (f"https://other.test/a?key={SECRET}&key2=1", "https://other.test/a?key2=1"),
        ("https://east.test/outside", "https://east.test/outside"),
        ("/login", "https://llm.test/login"),
        (f"https://east.test/{SECRET}/v1/y?key={SECRET}&q=1", f"{PREFIX}/y?q=1"),
        (f"/{SECRET}/v1/y", f"{PREFIX}/y"),
        ("y#z", f"{PREFIX}/y#z"),
    ],
)
def test_redirect_carries_nothing_of_the_endpoints(library, location, followed_to):
    def answer(request):
        if request.url.path.endswith("/x"):
            return library.Response(307, headers={"Location": location})

    site = Site(library, [KEYED_URL], answer)
    site.get(f"{PREFIX}/x")
    assert site.response.next_request.url == followed_to
    assert SECRET not in text_of(site.response.next_request) + str(site.response.headers)
    last = site.get(f"{PREFIX}/x", follow_redirects=True)
    assert (SECRET in text_of(last)) == followed_to.startswith(PREFIX)


def test_relative_redirect_from_a_replica_stays_on_that_replica(library):
    def answer(request):
        return request.url.path == "/v1/x" and library.Response(302, headers={"Location": "/a"})

    site = Site(library, ["http://one.test/v1"], answer)
    assert site.get(f"{PREFIX}/x", follow_redirects=True).url == "http://one.test/a"


def test_redirect_into_a_prefix_drops_the_first_hosts_credentials(library):
    def answer(request):
        if request.url.host == "other.test":
            return library.Response(307, headers={"Location": f"{PREFIX}/x"})

    site = Site(library, [EAST], answer)
    last = site.get("https://other.test", headers=OWN, follow_redirects=True)
    assert (last.headers["api-key"], "mine" in text_of(last)) == (SECRET, False)


# What the caller and the operator see.


def test_caller_and_its_functions_see_only_its_own_request(library):
    shown = []
    options = {name: shown.append for name in ("kind", "tenant")}
    site = Site(
        library, [KEYED_URL], classify_response=lambda r: shown.append(r.request), **options
    )
    request = library.Request("GET", f"{PREFIX}/x")
    assert site.transport.handle_request(request).request is request
    assert shown == [request] * 3


@pytest.mark.parametrize("error", ["ConnectError", "PoolTimeout"])
async def test_error_refers_to_the_callers_request_and_nothing_is_sent_again(library, error):
    def answer(request):
        cause = library.ReadError("first", request=request)
        raise getattr(library, error)("second", request=request) from cause

    site = Site(library, [KEYED_URL, EAST], answer)
    request = library.Request("GET", f"{PREFIX}/x")
    with pytest.raises(library.TransportError) as blocking:
        site.transport.handle_request(request)
    with pytest.raises(library.TransportError) as awaited:
        await site.transport.handle_async_request(request)
    for caught in blocking, awaited:
        assert caught.value.request is caught.value.__cause__.request is request
    assert len(site.seen) == 2


def test_no_name_log_line_label_error_or_repr_holds_a_key(library, caplog):
    caplog.set_level(logging.DEBUG)
    listed = [KEYED_URL, Endpoint(f"https://u:{SECRET}@east.test"), EAST]
    quota = {"x-ratelimit-limit": "9", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "90"}
    site = Site(
        library, listed, lambda _: library.Response(429, headers=quota), respect_rate_limits=True
    )
    instrument(site.transport.group, registry=(registry := prometheus_client.CollectorRegistry()))
    with pytest.raises(BulkheadFull) as refusal:
        [site.get(f"{PREFIX}/x") for _ in range(9)]
    group = site.transport.group
    assert list(group) == ["https://east.test#1", "https://east.test#2", "east"]
    metrics = prometheus_client.generate_latest(registry).decode()
    assert all(f'"{name}"' in metrics for name in group)
    shown = listed, [e.headers for e in listed], [(m, m.stats()) for m in group.values()]
    assert SECRET not in f"{shown} {refusal.value!r} {metrics} {caplog.text} {site.transport!r}"


# Lists.


def test_default_names_are_distinct_and_an_endpoint_in_two_lists_is_one(library):
    named = Endpoint("http://b.test", name="http://a.test#1")
    keys = [Endpoint("http://a.test", headers={"api-key": key}) for key in "12"]
    lists = {PREFIX: [*keys, "http://c.test", "http://c.test", named], "http://x.test": keys[1:]}
    site = Site(library, lists)
    numbered = ["a.test#2", "a.test#3", "c.test#1", "c.test#2", "a.test#1"]
    assert list(site.transport.group) == [f"http://{name}" for name in numbered]
    site.get("http://x.test")
    assert site.transport.group["http://a.test#3"].stats().admitted == 1


@pytest.mark.parametrize(
    ("endpoints", "error", "words"),
    [
        ({}, ValueError, "empty"),
        ({PREFIX: []}, ValueError, "empty"),
        ([EAST], TypeError, "map a base URL"),
        ({PREFIX: f"https://a.test/{SECRET}"}, TypeError, "must be a list"),
        ({PREFIX: EAST}, TypeError, "must be a list"),
        ({PREFIX: [{"api-key": SECRET}]}, TypeError, "Endpoint or a str"),
        ({PREFIX: [EAST, f"a.test/v1?key={SECRET}"]}, ValueError, "scheme"),
        ({PREFIX: ["localhost:8000"]}, ValueError, "scheme"),
        ({PREFIX: [f"https://u:{SECRET}/@a.test"]}, ValueError, "scheme"),
        ({PREFIX: [f"https://a.test/{SECRET}\n"]}, ValueError, "line break"),
        ({PREFIX: [EAST, f"https://1.2.3.999/{SECRET}"]}, ValueError, "not a valid URL"),
        ({"llm.test/v1": [EAST]}, ValueError, "scheme"),
        ({f"{PREFIX}?key={SECRET}": [EAST]}, ValueError, "no query"),
        ({PREFIX: [EAST], f"{PREFIX}/": [EAST]}, ValueError, "the same URL"),
        ({PREFIX: [EAST, EAST]}, ValueError, "named 'east'"),
        (
            {PREFIX: [EAST], "http://b.test": [Endpoint("http://c.test", name="east")]},
            ValueError,
            "named 'east'",
        ),
    ],
)
def test_bad_list_is_refused_at_once_without_being_quoted(library, endpoints, error, words):
    group = BulkheadGroup()
    with pytest.raises(error, match=words) as caught:
        library.Transport(library.MockTransport(None), group=group, endpoints=endpoints)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert (caught.value.__context__, len(group)) == (None, 0)


@pytest.mark.parametrize(
    "headers",
    [
        {"api-key": f"{SECRET}\n"},
        {"api-key": f" {SECRET}"},
        {"api-key": f"{SECRET}\r\nx: y"},
        {"api-key": f"{SECRET}\N{RIGHT DOUBLE QUOTATION MARK}"},
        {"api-key": SECRET.encode()},
        {"api-key": None},
        {f"api-key: {SECRET}": ""},
        {"api-key": SECRET, "Api-Key": SECRET},
        {"Content-Length": "1"},
        f"api-key: {SECRET}",
    ],
)
def test_header_that_could_not_be_sent_is_refused_without_being_quoted(headers):
    with pytest.raises((TypeError, ValueError), match="header") as caught:
        Endpoint("https://east.test", headers=headers)
    assert SECRET not in str(caught.value)


def test_endpoint_is_an_immutable_value():
    endpoint = Endpoint(EAST.url, headers=(headers := {"api-key": SECRET}), name="east")
    headers.clear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        endpoint.url = "https://other.test"
    with pytest.raises(TypeError):
        endpoint.headers["api-key"] = ""
    assert {endpoint, copy.deepcopy(endpoint), pickle.loads(pickle.dumps(endpoint))} == {EAST}
    assert endpoint.headers == {"api-key": SECRET}
