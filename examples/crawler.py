"""Crawl 200 sites through one client while five of them hang, and see the rest go on.

Each site is a port on loopback. The hung sites are asked for 500 pages first, enough to fill
a plain client's pool five times over. The transport keeps room for the others. Three more ask
for a Crawl-delay in their robots.txt, which becomes a quota on that site's bulkhead.
"""

import asyncio
import time
from urllib.robotparser import RobotFileParser

import httpx

from aiobulkhead import BulkheadGroup, BulkheadTransport, Quota

SITES, HUNG_SITES, DELAYED_SITES = 200, 5, 3
CRAWL_DELAY = 1  # seconds between requests, which those last ask for
GRACE = 2  # requests by which a site lets a crawler run ahead of its delay
PAGES, HUNG_PAGES = 4, 100  # that a front page links to


async def start_site(pages: int, awake: asyncio.Event, crawl_delay: int = 0) -> asyncio.Server:
    """The front page lists the other pages, which answer only while the site is awake."""
    next_page_at = 0.0

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal next_page_at
        path, status, text = (await reader.readuntil(b"\r\n\r\n")).split()[1], 200, ""
        if path == b"/robots.txt":
            text = f"User-agent: *\nCrawl-delay: {crawl_delay}" if crawl_delay else ""
        elif time.monotonic() < next_page_at - GRACE * crawl_delay:
            status = 429
        else:
            next_page_at = (next_page_at or time.monotonic()) + crawl_delay
            if path == b"/":
                text = " ".join(f"/{page}" for page in range(pages))
            else:
                await awake.wait()
        writer.write(f"HTTP/1.1 {status} \r\nConnection: close\r\n\r\n{text}".encode())
        writer.close()

    return await asyncio.start_server(answer, "127.0.0.1", 0, backlog=pages + 1)


async def crawl(client: httpx.AsyncClient, url: httpx.URL) -> int:
    """Fetch a page and all that it links to. Returns the number of pages."""
    links = (await client.get(url)).raise_for_status().text.split()
    return 1 + sum(await asyncio.gather(*(crawl(client, url.join(link)) for link in links)))


async def crawl_site(client: httpx.AsyncClient, hosts: BulkheadGroup, port: int) -> int:
    host, robots = f"127.0.0.1:{port}", RobotFileParser()
    robots.parse((await client.get(f"http://{host}/robots.txt")).text.splitlines())
    if delay := robots.crawl_delay("example-crawler"):
        # The request for robots.txt has made the host's bulkhead, so change its live settings.
        bulkhead = hosts.bulkhead(host)
        bulkhead.quotas, bulkhead.max_limit = [Quota(1, per=float(delay))], 1
    return await crawl(client, httpx.URL(f"http://{host}/"))


async def crawl_all(
    client: httpx.AsyncClient, hosts: BulkheadGroup, sites: list[asyncio.Server]
) -> int:
    ports = (site.sockets[0].getsockname()[1] for site in sites)
    return sum(await asyncio.gather(*(crawl_site(client, hosts, port) for port in ports)))


async def main() -> None:
    awake, recovered = asyncio.Event(), asyncio.Event()
    awake.set()
    hung = [await start_site(HUNG_PAGES, recovered) for _ in range(HUNG_SITES)]
    healthy = [await start_site(PAGES, awake) for _ in range(SITES - HUNG_SITES)]
    delayed = [await start_site(PAGES, awake, CRAWL_DELAY) for _ in range(DELAYED_SITES)]

    # The sites share this process's file descriptors, hence a total below the default.
    transport = BulkheadTransport(max_total=200, max_wait=None, trust_env=False)
    async with httpx.AsyncClient(transport=transport, timeout=120) as client:

        def unanswered() -> int:
            return sum(host.in_flight + host.waiting for host in transport.group.values())

        stuck = asyncio.create_task(crawl_all(client, transport.group, hung))
        while unanswered() < HUNG_SITES * HUNG_PAGES and not stuck.done():
            await asyncio.sleep(0.05)

        began = time.monotonic()
        pages = await crawl_all(client, transport.group, healthy)
        print(
            f"{pages} pages from {len(healthy)} healthy sites in {time.monotonic() - began:.1f} s"
        )
        print(f"{unanswered()} requests to {len(hung)} hung sites are still unanswered")

        recovered.set()
        print(f"{await stuck} pages from those, once they have recovered")

        began = time.monotonic()
        pages = await crawl_all(client, transport.group, delayed)
        print(f"{pages} pages in {time.monotonic() - began:.0f} s from sites with a Crawl-delay")
    for site in hung + healthy + delayed:
        site.close()


if __name__ == "__main__":
    asyncio.run(main())
