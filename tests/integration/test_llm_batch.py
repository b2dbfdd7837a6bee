"""examples/llm_batch.py as a process, with the real SDKs, against its stand-in provider."""

import asyncio
import json
import os
import re
import runpy
import signal
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.servers import ROOT

SCRIPT = ROOT / "examples" / "llm_batch.py"
StandIn = runpy.run_path(str(ROOT / "examples" / "llm_provider.py"))["Provider"]
EITHER_SDK = pytest.mark.parametrize("sdk", ["openai", "anthropic"])

pytestmark = pytest.mark.slow


class Provider(StandIn):
    """Keeps the prompts that it answers, holds its answers after `hold_after`, and can fail."""

    def __init__(self, hold_after=None, errors=None, **limits):
        super().__init__(seconds=0.02, **limits)
        self.prompts, self.hold_after, self.errors = [], hold_after, errors or {}
        self.holding, self.go = asyncio.Event(), asyncio.Event()

    async def answer(self, prompt):
        if self.errors.get(prompt):
            raise self.errors[prompt].pop(0)
        self.prompts.append(prompt)
        if self.hold_after is not None and len(self.prompts) > self.hold_after:
            self.holding.set()
            await self.go.wait()
        return await super().answer(prompt)


class Job:
    def __init__(self, folder, count, sdk="openai"):
        self.input, self.output, self.sdk = folder / "in.jsonl", folder / "out.jsonl", sdk
        self.prompts = [f"prompt {n}" for n in range(count)]
        records = ({"id": f"#{n}", "prompt": prompt} for n, prompt in enumerate(self.prompts))
        self.input.write_text("".join(json.dumps(record) + "\n" for record in records))

    @asynccontextmanager
    async def started(self, provider):
        name = self.sdk.upper()
        env = os.environ | {f"{name}_BASE_URL": provider.url, f"{name}_API_KEY": "none"}
        words = [self.input, self.output, "--model", "small", "--sdk", self.sdk]
        async with script(*words, env=env) as process:
            yield process

    async def run(self, provider):
        async with self.started(provider) as process:
            return await finish(process)

    def replies(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def assert_complete(self):
        expected = [(f"#{n}", prompt.upper()) for n, prompt in enumerate(self.prompts)]
        assert sorted((r["id"], r["reply"]) for r in self.replies()) == sorted(expected)


@asynccontextmanager
async def script(*words, **options):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, SCRIPT, *words, stdout=pipe, stderr=pipe, **options
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def finish(process):
    printed, complaints = await process.communicate()
    assert b"Traceback" not in complaints, complaints.decode()
    return process.returncode, printed.decode()


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


async def test_demo_answers_every_prompt_with_few_refusals():
    async with script() as process:
        code, printed = await finish(process)
    assert code == 0
    assert "1000 of 1000 prompts answered" in printed
    assert int(re.search(r"(\d+) requests refused", printed)[1]) < 150


@EITHER_SDK
async def test_ctrl_c_drains_and_a_second_run_sends_nothing_twice(tmp_path, sdk):
    job = Job(tmp_path, 200, sdk)
    errors = {"prompt 150": [web.HTTPInternalServerError()]}
    async with Provider(hold_after=20, errors=errors, requests=40, per=1, at_once=999) as provider:
        async with job.started(provider) as process:
            await provider.holding.wait()
            process.send_signal(signal.SIGINT)
            await process.stderr.readuntil(b"Waiting for the calls in flight")
            provider.go.set()
            code, printed = await finish(process)
        saved = len(job.replies())
        assert 20 < saved == len(provider.prompts) < 200
        assert (code, f"{saved} of 200 prompts answered" in printed) == (1, True)

        with job.output.open("a") as replies:
            replies.write('{"id": "#199", "rep')
        code, printed = await job.run(provider)
    assert (code, f"200 of 200 prompts answered, {saved} of them earlier" in printed) == (0, True)
    assert sorted(provider.prompts) == sorted(job.prompts)
    assert provider.refused <= 20
    job.assert_complete()


async def test_second_ctrl_c_gives_up_the_calls_in_flight_and_still_reports(tmp_path):
    job = Job(tmp_path, 100)
    async with Provider(hold_after=0) as provider, job.started(provider) as process:
        await provider.holding.wait()
        process.send_signal(signal.SIGINT)
        await process.stderr.readuntil(b"Press Ctrl-C again")
        process.send_signal(signal.SIGINT)
        code, printed = await finish(process)
    assert (code, "0 of 100 prompts answered" in printed) == (130, True)


async def test_bad_prompt_is_reported_and_an_empty_account_ends_the_job(tmp_path):
    job = Job(tmp_path, 1000)
    body = json.dumps({"error": {"code": "insufficient_quota", "message": "no credit"}})
    errors = {
        prompt: [web.HTTPTooManyRequests(text=body, content_type="application/json")]
        for prompt in job.prompts[30:]
    }
    errors["prompt 3"] = [web.HTTPBadRequest()]
    async with Provider(errors=errors, requests=9999, at_once=999) as provider:
        code, printed = await job.run(provider)
    assert (code, "29 of 1000 prompts answered" in printed) == (1, True)
    assert "1 failed with BadRequestError" in printed
    assert 1 <= int(re.search(r"(\d+) failed with RateLimitError", printed)[1]) < 500


class KeyedProvider(Provider):
    """Answers 401 to any key but its own."""

    def __init__(self, key, **options):
        super().__init__(**options)
        self.key, self.keys_seen = key, set()

    async def handle(self, request):
        key = request.headers.get("authorization", "")
        self.keys_seen.add(key := key.removeprefix("Bearer "))
        return await super().handle(request) if key == self.key else web.Response(status=401)


async def test_job_is_spread_over_endpoints_and_outlives_a_bad_key(tmp_path):
    job, keys = Job(tmp_path, 150), {"GOOD": "good", "BAD": "revoked"}
    async with KeyedProvider("good") as good, KeyedProvider("") as free, KeyedProvider("x") as bad:
        listed = f"GOOD={good.url}", free.url, f"BAD={bad.url}"
        words = [job.input, job.output, "--model=small"]
        words += [f"--endpoint={each}" for each in listed]
        async with script(*words, env=os.environ | keys) as process:
            code, _ = await finish(process)
    assert (code, good.keys_seen, free.keys_seen, bad.keys_seen) == (0, {"good"}, {""}, {"revoked"})
    assert min(len(good.prompts), len(free.prompts)) >= 10
    job.assert_complete()


def test_endpoints_key_goes_in_the_header_of_its_sdk(example, monkeypatch):
    monkeypatch.setenv("KEY", "k\n")
    endpoint = example["endpoint_of"]("KEY=https://a.test?version=1", "anthropic")
    assert (endpoint.url, endpoint.headers) == ("https://a.test?version=1", {"x-api-key": "k"})


@pytest.mark.parametrize("text", ["sk_123=https://a.test", "a.test/sk_123"])
def test_bad_endpoint_is_refused_without_being_quoted(example, capsys, text):
    with pytest.raises(SystemExit):
        example["parse_arguments"]([str(SCRIPT), "out", "--model=small", f"--endpoint={text}"])
    complaint = capsys.readouterr().err
    assert ("error: --endpoint" in complaint, "sk_123" in complaint) == (True, False)


def test_replies_cut_at_any_byte_are_mended(example, tmp_path):
    path, first, last = tmp_path / "out", b'{"id": 1, "reply": "a"}\n', b'{"id": 2, "reply": "b"}\n'
    for length in range(len(last) + 1):
        path.write_bytes(first + last[:length])
        kept = length >= len(last) - 1
        assert example["read_answered"](path) == ({1, 2} if kept else {1})
        assert path.read_bytes() == first + (last if kept else b"")


@pytest.mark.parametrize("text", [b'{"id": 1, "prompt": "a"}', b"my notes", b"{\n{}\n"])
def test_another_file_given_for_the_replies_is_left_alone(example, tmp_path, text):
    (path := tmp_path / "out").write_bytes(text)
    with pytest.raises(SystemExit, match="line 1: this is not a file of replies"):
        example["read_answered"](path)
    assert path.read_bytes() == text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"prompt": "a"}\n\n{"text": "b"}\n', "line 3"),
        ('{"prompt": "a"}\n{"id": 1, "prompt": "b"}\n', "the id 1 is used more than once"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_sent(example, tmp_path, text, complaint):
    (path := tmp_path / "in").write_text(text)
    args = example["parse_arguments"]([str(path), str(tmp_path / "out"), "--model=small"])
    with pytest.raises(SystemExit, match=complaint):
        await example["run"](args)
