from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

HEADING = "pydantic-ai"


async def test_a_run_takes_a_slot(page, witness):
    await witness.assert_limited(lambda: page.agent.run("Hi"))
    await witness.assert_limited(lambda: page.agent.run_sync("Hi"))
    await witness.assert_refused_when_closed(lambda: page.agent.run("Hi"))


async def test_anthropic_takes_the_same_client(page, witness, provider):
    anthropic = AnthropicProvider(api_key="...", base_url=provider.url, http_client=page.client)
    agent = Agent(AnthropicModel("small", provider=anthropic))
    await witness.assert_limited(lambda: agent.run("Hi"))


async def test_no_slot_is_held_while_a_tool_runs(page, witness, provider):
    held_in_tool = []

    @page.agent.tool_plain
    def look_up() -> str:
        held_in_tool.append(provider.count_slots())
        return "found"

    assert await witness.slots_held_by(lambda: page.agent.run("Hi")) == [1, 1]
    assert held_in_tool == [0]


async def test_a_model_named_in_a_string_is_unlimited(page, witness, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "...")
    await witness.assert_bypasses(lambda: Agent("openai-chat:small").run("Hi"))
    await witness.assert_bypasses(lambda: page.agent.run("Hi", model="openai-chat:small"))
