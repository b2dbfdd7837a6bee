from functools import partial

import litellm
import pytest

from aiobulkhead import is_refusal

HEADING = "LiteLLM"
WITH_A_HANDLER = ["anthropic/small", "gemini/small"]

pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")  # pydantic's, on LiteLLM


async def assert_times_out_when_closed(witness, call):
    error = await witness.error_when_closed(call)
    assert isinstance(error, litellm.Timeout)
    assert not is_refusal(error)  # as the page warns


async def test_the_sessions_cover_openai(page, witness):
    call = partial(litellm.acompletion, "openai/small", **page.request)
    await witness.assert_limited(partial(litellm.completion, "openai/small", **page.request))
    await witness.assert_limited(call)
    await assert_times_out_when_closed(witness, call)


@pytest.mark.parametrize("model", WITH_A_HANDLER)
async def test_a_handler_covers_other_providers(page, witness, model):
    blocking = partial(litellm.completion, model, client=page.blocking_handler, **page.request)
    call = partial(litellm.acompletion, model, client=page.handler, **page.request)
    await witness.assert_limited(blocking)
    await witness.assert_limited(call)
    await assert_times_out_when_closed(witness, call)


@pytest.mark.parametrize("model", WITH_A_HANDLER)
async def test_other_providers_are_unlimited_without_the_right_handler(page, witness, model):
    blocking = partial(litellm.completion, model, **page.request)
    await witness.assert_bypasses(partial(litellm.acompletion, model, **page.request))
    await witness.assert_bypasses(blocking)
    await witness.assert_bypasses(partial(blocking, client=page.handler))


async def test_responses_need_the_handler_even_for_openai(page, witness, provider):
    call = partial(litellm.aresponses, "Hi", "openai/small", api_key="...", api_base=provider.url)
    await witness.assert_limited(partial(call, client=page.handler))
    await witness.assert_bypasses(call)


async def test_a_session_that_is_set_after_the_first_call_is_ignored(page, witness):
    call = partial(litellm.completion, "openai/small", **page.request)
    session, litellm.client_session = litellm.client_session, None
    await witness.slots_held_by(call)
    litellm.client_session = session
    await witness.assert_bypasses(call)
