import ssl
from functools import partial

import pytest
from google import genai

HEADING = "Gemini"
REQUEST = {"model": "small", "contents": "Hi"}


async def test_blocking_and_async_calls_take_a_slot(page, witness):
    call = partial(page.gemini.aio.models.generate_content, **REQUEST)
    await witness.assert_limited(partial(page.gemini.models.generate_content, **REQUEST))
    await witness.assert_limited(call)
    await witness.assert_refused_when_closed(call)


async def test_client_args_alone_leave_async_calls_unlimited(page, witness):
    options = page.options.model_copy(update={"async_client_args": None})
    async with genai.Client(api_key="...", http_options=options).aio as gemini:
        await witness.assert_bypasses(partial(gemini.models.generate_content, **REQUEST))


async def test_the_live_api_connects_past_a_closed_bulkhead(page, provider):
    page.transport.group[provider.host].pin(0)
    connections = provider.connections
    with pytest.raises(ssl.SSLError):  # it insists on TLS, which the stand-in does not speak
        async with page.gemini.aio.live.connect(model="small"):
            pass
    assert provider.connections == connections + 1
