"""Blocking calls in a real Jupyter kernel, whose cells run on an event loop's thread."""

import textwrap

import pytest
from jupyter_client.manager import KernelManager

from tests.support.http_server import http_server
from tests.support.servers import free_port

PRELUDE = """
import asyncio, time
from aiobulkhead import Bulkhead, Fixed, Quota

asyncio.get_running_loop()
QUOTAS = [Quota(10, per=1, burst=1)]

def check_five_calls_are_paced(calls):
    began = time.monotonic()
    assert len(calls()) == 5
    assert time.monotonic() - began >= 0.39
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Returns the name and message of the cell's error, or None."""

    def run_cell(code):
        reply = client.execute(textwrap.dedent(code), reply=True, timeout=120)["content"]
        return None if reply["status"] == "ok" else f"{reply['ename']}: {reply['evalue']}"

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "connection.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        assert run_cell(PRELUDE) is None
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_series_apply_waits_for_a_quota(run_cell):
    cell = """
        import pandas

        @Bulkhead("llm", quotas=QUOTAS, max_wait=None)
        def ask(prompt):
            return prompt

        check_five_calls_are_paced(lambda: pandas.Series(range(5)).apply(ask))
    """
    assert run_cell(cell) is None


def test_the_blocking_openai_client_waits_for_a_quota(run_cell):
    with http_server(port := free_port()):
        cell = f"""
            import openai
            from aiobulkhead.httpx2 import BulkheadTransport

            client = openai.OpenAI(
                base_url="http://127.0.0.1:{port}",
                api_key="dummy",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(transport=BulkheadTransport(quotas=QUOTAS)),
            )
            ask = client.chat.completions.with_raw_response.create
            ask(model="m", messages=[])  # the first call is slow for its imports alone
            check_five_calls_are_paced(lambda: [ask(model="m", messages=[]) for _ in range(5)])
        """
        assert run_cell(cell) is None


def test_a_plain_with_on_map_waits_for_a_quota(run_cell):
    cell = """
        def calls():
            with Bulkhead("llm", quotas=QUOTAS).map(str, range(5)) as replies:
                return list(replies)

        check_five_calls_are_paced(calls)
    """
    assert run_cell(cell) is None


BLOCKING_CALLS = ["with db: pass", "with db.map(str, range(3)) as results: list(results)"]


@pytest.mark.parametrize("blocking_call", BLOCKING_CALLS)
def test_a_slot_that_a_task_of_the_kernels_loop_holds_is_not_waited_for(run_cell, blocking_call):
    cell = """
        db = Bulkhead("db", initial_limit=1, policy=Fixed(), max_wait=None)
        holder = asyncio.create_task(db(asyncio.sleep)(600))
        await asyncio.sleep(0)
    """
    assert run_cell(cell) is None
    assert run_cell(blocking_call).startswith("RuntimeError")
    assert run_cell("holder.cancel(); await asyncio.wait([holder])") is None
    assert run_cell(blocking_call) is None


@pytest.mark.parametrize("blocking_call", BLOCKING_CALLS)
def test_a_bulkhead_that_is_pinned_at_0_is_not_waited_for(run_cell, blocking_call):
    assert run_cell('db = Bulkhead("db", max_wait=None); db.pin(0)') is None
    error = run_cell(blocking_call)
    assert error.startswith("RuntimeError") and "pinned at 0" in error
