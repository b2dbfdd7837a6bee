"""Answer a file of prompts as fast as the provider allows, and lose none of the replies.

    pip install 'aiobulkhead[httpx2]' tqdm openai          # or anthropic
    python llm_batch.py prompts.jsonl replies.jsonl --model MODEL [--sdk anthropic]

Each line in is {"id": ..., "prompt": "..."}; the id defaults to the number of the line. Each line
out is {"id": ..., "reply": "..."}, in the order in which replies came. Ctrl-C waits for the calls
in flight, and a second one does not. Run it again to send only the prompts that have no reply.

The SDK reads its key and base URL from the environment. To spread the job over several keys or
servers, give each one's base URL, after the environment variable that holds its key:

    --endpoint KEY_1=https://api.openai.com/v1 --endpoint KEY_2=https://api.openai.com/v1
    --endpoint http://gpu1:8000/v1                         # this one is sent no key

With no arguments, this runs a demo against the stand-in in llm_provider.py, which needs aiohttp.
"""

import argparse
import asyncio
import importlib
import json
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from aiobulkhead import Bulkhead, Endpoint
from aiobulkhead.httpx2 import BulkheadTransport

RETRIES = 8  # enough to outlast a minute of errors
POOL = "https://endpoints.invalid"  # what the SDK calls; the transport picks a real endpoint
# With several endpoints, one bad key or empty account does not stop the job. So many in a row do.
FATAL_IN_A_ROW = 50
# Without these, a NAT may drop the connection while a long reply is being written.
KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in [("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 60), ("TCP_KEEPCNT", 5)]
    if hasattr(socket, name)
]


def endpoint_of(text: str, sdk: str) -> Endpoint:
    """From `VARIABLE=URL` or `URL`. A key on the command line would show in `ps`."""
    if not (match := re.fullmatch(r"(\w+)=(.*)", text)):
        return Endpoint(text, headers={})
    variable, url = match.groups()
    if not (key := os.environ.get(variable, "").strip()):
        raise ValueError("what comes before '=' must name an environment variable that is set")
    headers = {"Authorization": f"Bearer {key}"} if sdk == "openai" else {"x-api-key": key}
    return Endpoint(url, headers=headers)


def connect(sdk, endpoints: list[Endpoint]):
    transport = BulkheadTransport(
        respect_rate_limits=True,
        socket_options=KEEP_ALIVE,
        endpoints={POOL: endpoints} if endpoints else None,
    )
    client = sdk.AsyncOpenAI if sdk.__name__ == "openai" else sdk.AsyncAnthropic
    return client(
        **({"base_url": POOL, "api_key": "unused"} if endpoints else {}),
        http_client=sdk.DefaultAsyncHttpxClient(transport=transport),
        max_retries=0,  # map retries, and knows to stop at Ctrl-C
        timeout=sdk.Timeout(600, connect=30, pool=None),  # wait for a quota, however long
    )


async def ask(client, args, prompt: str) -> str:
    """The call. Change this to suit your job."""
    request = {"model": args.model, "messages": [{"role": "user", "content": prompt}]}
    if args.sdk == "openai":
        reply = await client.chat.completions.create(
            **request, max_completion_tokens=args.max_tokens
        )
        return reply.choices[0].message.content
    reply = await client.messages.create(**request, max_tokens=args.max_tokens)
    return "".join(block.text for block in reply.content if block.type == "text")


def dooms_the_job(error: Exception) -> bool:
    """A bad key, an unknown model or an empty account would fail every prompt."""
    no_money = ("insufficient_quota", "enforced_spend_limit_reached", "credit balance is too low")
    status, body = getattr(error, "status_code", None), str(getattr(error, "body", ""))
    return status in (401, 402, 403, 404) or any(words in body for words in no_money)


def read_prompts(path: Path) -> Iterator[dict]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                if (record := parse(line, "prompt")) is None:
                    sys.exit(f'{path}, line {number}: expected {{"id": ..., "prompt": "..."}}')
                yield {"id": number} | record


def read_answered(path: Path) -> set:
    """The ids that have a reply. Mends the last line, if a crash has cut it short."""
    answered = set()
    with path.open("ab+") as lines:
        lines.seek(0)
        for number, line in enumerate(lines, 1):
            whole = line.endswith(b"\n")
            if (record := parse(line, "id", "reply")) is not None:
                answered.add(record["id"])
                if not whole:
                    lines.write(b"\n")
            elif not whole and b'{"id": '.startswith(line[:7]) and parse(line) is None:
                lines.truncate(lines.tell() - len(line))
            elif line.strip():
                sys.exit(f"{path}, line {number}: this is not a file of replies")
    return answered


def parse(line: bytes, *keys: str) -> dict | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    fits = isinstance(record, dict) and isinstance(record.get("id", 0), str | int)
    return record if fits and all(key in record for key in keys) else None


@contextmanager
def draining_on_signal(results) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM stops the batch. The second acts as it usually does."""
    loop = asyncio.get_running_loop()

    def drain(*_) -> None:
        results.stop()
        restore()
        note = "Waiting for the calls in flight. Press Ctrl-C again to give them up."
        loop.call_soon_threadsafe(tqdm.write, note, sys.stderr)

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    usual = {number: signal.signal(number, drain) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()


async def run(args) -> bool:
    """Returns whether every prompt now has a reply."""
    ids = Counter(record["id"] for record in read_prompts(args.prompts))
    if repeated := [key for key, count in ids.items() if count > 1]:
        sys.exit(f"{args.prompts}: the id {repeated[0]!r} is used more than once")
    earlier = read_answered(args.replies) & ids.keys()
    answered, errors, began = len(earlier), Counter(), time.monotonic()

    sdk = importlib.import_module(args.sdk)
    client = connect(sdk, args.endpoints)
    transient = sdk.APIConnectionError, sdk.InternalServerError
    fatal_errors, most_fatal = 0, 1
    if len(args.endpoints) > 1:  # another endpoint may accept what one has rejected
        transient += sdk.AuthenticationError, sdk.PermissionDeniedError
        most_fatal = FATAL_IN_A_ROW
    batch = Bulkhead(args.model).map(
        lambda record: ask(client, args, record["prompt"]),
        (record for record in read_prompts(args.prompts) if record["id"] not in earlier),
        retries=RETRIES,
        retry_on=transient,
        ordered=False,  # so that each reply is saved as soon as it comes
        with_items=True,
        return_exceptions=True,
    )
    try:
        with (
            args.replies.open("a", encoding="utf-8") as out,
            tqdm(total=len(ids), initial=answered, unit="prompt") as bar,
            draining_on_signal(batch),
        ):
            async with client, batch as results:
                async for record, reply in results:
                    if isinstance(reply, Exception):
                        errors[type(reply).__name__] += 1
                        tqdm.write(f"{record['id']!r} failed: {reply!r}", sys.stderr)
                        fatal_errors += dooms_the_job(reply)
                        if fatal_errors >= most_fatal:
                            results.stop()
                    else:
                        out.write(json.dumps({"id": record["id"], "reply": reply}) + "\n")
                        out.flush()
                        answered, fatal_errors = answered + 1, 0
                    stats = results.stats()
                    bar.set_postfix(in_flight=stats.in_flight, failed=stats.failed, refresh=False)
                    bar.update()
    finally:
        print(f"{answered} of {len(ids)} prompts answered, {len(earlier)} of them earlier")
        print(f"{batch.stats().retried} retries, {time.monotonic() - began:.0f} s")
        for name, count in errors.most_common():
            print(f"{count} failed with {name}")
        if answered < len(ids):
            print(f"Run it again to send the other {len(ids) - answered}.")
    return answered == len(ids)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path, help="the JSONL file to read")
    parser.add_argument("replies", type=Path, help="the JSONL file to add to")
    parser.add_argument("--model", required=True)
    parser.add_argument("--sdk", choices=["openai", "anthropic"], default="openai")
    parser.add_argument("--max-tokens", type=int, default=1024, help="the longest reply")
    parser.add_argument(
        "--endpoint", action="append", default=[], metavar="[VARIABLE=]URL", help="repeat for each"
    )
    args = parser.parse_args(words)
    try:
        args.endpoints = [endpoint_of(text, args.sdk) for text in args.endpoint]
    except ValueError as error:
        parser.error(f"--endpoint: {error}")
    if not args.prompts.exists():
        parser.error(f"there is no file {args.prompts}")
    return args


async def demo() -> bool:
    from llm_provider import Provider

    async with Provider() as provider:
        os.environ.update(OPENAI_BASE_URL=provider.url, OPENAI_API_KEY="none", no_proxy="127.0.0.1")
        with tempfile.TemporaryDirectory() as folder:
            prompts, replies = Path(folder, "prompts.jsonl"), Path(folder, "replies.jsonl")
            prompts.write_text("".join(f'{{"prompt": "prompt {n}"}}\n' for n in range(1000)))
            complete = await run(parse_arguments([str(prompts), str(replies), "--model=small"]))
    print(f"{provider.refused} requests refused by a provider whose limits the job was not told")
    return complete


if __name__ == "__main__":
    try:
        complete = asyncio.run(run(parse_arguments(sys.argv[1:])) if sys.argv[1:] else demo())
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if complete else 1)
