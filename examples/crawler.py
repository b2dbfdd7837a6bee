"""Crawl 200 sites through one client while five of them hang, and see the rest go on.

Each site is a port on loopback. The hung sites are asked for 500 pages first, enough to fill
a plain client's pool five times over. The transport keeps room for the others.
"""

import asyncio
import time

import httpx

from aiobulkhead import BulkheadTransport

SITES, HUNG_SITES = 200, 5
PAGES, HUNG_PAGES = 4, 100  # that a front page links to


async def start_site(pages: int, awake: asyncio.Event) -> asyncio.Server:
    """The front page lists the other pages, which answer only while the site is awake."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET / "):
            links = " ".join(f"/{page}" for page in range(pages))
        else:
            links = ""
            await awake.wait()
        writer.write(f"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{links}".encode())
        writer.close()

    return await asyncio.start_server(answer, "127.0.0.1", 0, backlog=pages + 1)


async def crawl(client: httpx.AsyncClient, url: httpx.URL) -> int:
    """Fetch a page and all that it links to. Returns the number of pages."""
    links = (await client.get(url)).raise_for_status().text.split()
    return 1 + sum(await asyncio.gather(*(crawl(client, url.join(link)) for link in links)))


async def crawl_all(client: httpx.AsyncClient, sites: list[asyncio.Server]) -> int:
    urls = (httpx.URL(f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}/") for site in sites)
    return sum(await asyncio.gather(*(crawl(client, url) for url in urls)))


async def main() -> None:
    awake, recovered = asyncio.Event(), asyncio.Event()
    awake.set()
    hung = [await start_site(HUNG_PAGES, recovered) for _ in range(HUNG_SITES)]
    healthy = [await start_site(PAGES, awake) for _ in range(SITES - HUNG_SITES)]

    # The sites share this process's file descriptors, hence a total below the default.
    transport = BulkheadTransport(max_total=200, max_wait=None, trust_env=False)
    async with httpx.AsyncClient(transport=transport, timeout=120) as client:

        def unanswered() -> int:
            return sum(host.in_flight + host.waiting for host in transport.group.values())

        stuck = asyncio.create_task(crawl_all(client, hung))
        while unanswered() < HUNG_SITES * HUNG_PAGES and not stuck.done():
            await asyncio.sleep(0.05)

        began = time.monotonic()
        pages = await crawl_all(client, healthy)
        print(
            f"{pages} pages from {len(healthy)} healthy sites in {time.monotonic() - began:.1f} s"
        )
        print(f"{unanswered()} requests to {len(hung)} hung sites are still unanswered")

        recovered.set()
        print(f"{await stuck} pages from those, once they have recovered")
    for site in hung + healthy:
        site.close()


if __name__ == "__main__":
    asyncio.run(main())
