import pytest
from langchain_openai import OpenAIEmbeddings

HEADING = "LangChain"


async def drain(stream):
    return [chunk async for chunk in stream]


@pytest.mark.parametrize("model", ["gpt", "claude"])
async def test_blocking_and_async_calls_take_a_slot(page, witness, model):
    model = getattr(page, model)
    await witness.assert_limited(lambda: model.invoke("Hi"))
    await witness.assert_limited(lambda: model.ainvoke("Hi"))
    await witness.assert_refused_when_closed(lambda: model.ainvoke("Hi"))


async def test_streams_take_a_slot_and_give_it_back(page, witness):
    await witness.assert_limited(lambda: list(page.gpt.stream("Hi")))
    await witness.assert_limited(lambda: drain(page.gpt.astream("Hi")))


@pytest.mark.parametrize("model", ["ChatOpenAI", "ChatAnthropic"])
@pytest.mark.parametrize(
    ("given", "method"), [("http_client", "ainvoke"), ("http_async_client", "invoke")]
)
async def test_one_client_alone_leaves_the_other_calls_unlimited(
    page, witness, provider, model, given, method
):
    client = {given: page.clients[given]}
    model = getattr(page, model)(model="small", api_key="...", base_url=provider.url, **client)
    await witness.assert_bypasses(lambda: getattr(model, method)("Hi"))


async def test_embeddings_need_the_clients_too(page, witness, provider):
    # Checking the length would download a tokenizer.
    options = {"api_key": "...", "base_url": provider.url, "check_embedding_ctx_length": False}
    limited, plain = OpenAIEmbeddings(**options, **page.clients), OpenAIEmbeddings(**options)
    await witness.assert_limited(lambda: limited.embed_query("Hi"))
    await witness.assert_bypasses(lambda: plain.embed_query("Hi"))
