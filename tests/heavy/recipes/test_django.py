import sys
from types import ModuleType

import django
import pytest
from django.conf import settings
from django.test import AsyncClient, Client, override_settings
from django.urls import path

from .recipe import Witness

HEADING = "Django"


@pytest.fixture(scope="module", autouse=True)
def _configured():
    settings.configure(ALLOWED_HOSTS=["testserver"])
    django.setup()


@pytest.fixture(autouse=True)
def _installed(page, monkeypatch):
    shop = ModuleType("shop")
    shop.urlpatterns = [path("charge", page.charge)]
    shop.RefusalMiddleware = page.RefusalMiddleware
    monkeypatch.setitem(sys.modules, "shop", shop)
    with override_settings(ROOT_URLCONF="shop", MIDDLEWARE=["shop.RefusalMiddleware"]):
        yield


async def test_the_view_takes_a_slot_under_wsgi_and_asgi(page, provider):
    witness = Witness(provider, page.payments)
    await witness.assert_limited(lambda: Client().post("/charge"))
    await witness.assert_limited(lambda: AsyncClient().post("/charge"))


async def test_a_refusal_is_a_503_under_wsgi_and_asgi(page):
    page.payments.pin(0)
    for response in (Client().post("/charge"), await AsyncClient().post("/charge")):
        assert (response.status_code, response["Retry-After"]) == (503, "1")


def test_without_the_middleware_a_refusal_is_a_500(page):
    page.payments.pin(0)
    with override_settings(MIDDLEWARE=[]):
        assert Client(raise_request_exception=False).post("/charge").status_code == 500
