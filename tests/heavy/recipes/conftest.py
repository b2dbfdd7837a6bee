import pytest

pytest.register_assert_rewrite("tests.heavy.recipes.recipe")

from .provider import running_provider  # noqa: E402
from .recipe import Witness, run_recipe  # noqa: E402


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
async def page(request, provider):
    """The names that the recipe under the test module's `HEADING` has defined."""
    return await run_recipe(request.module.HEADING, {"https://api.example.com": provider.url})


@pytest.fixture
def witness(page, provider):
    return Witness(provider, page.transport.group[provider.host])
