"""What needs a process or a compiler of its own: `fork`, and generators that have no frame."""

import subprocess
import sys

import pytest

FORKING = """
import os, signal, threading
from aiobulkhead import BulkheadGroup

inside, go_on = threading.Event(), threading.Event()

class Stuck:
    '''Keeps another thread inside the bulkhead's lock.'''
    state, interval = "stuck", 0
    def start(self): return self
    def record(self, *sample): pass
    def tick(self, load):
        if load.in_flight and not inside.is_set():
            inside.set()
            go_on.wait()

group = BulkheadGroup(initial_limit=1, max_wait=None, policy=Stuck())
bulkhead = group.bulkhead("dep")

with bulkhead:
    thread = threading.Thread(target=bulkhead(lambda: None))
    thread.start()
    inside.wait()
    if child := os.fork():
        os.wait()
        go_on.set()
    else:
        signal.alarm(30)
        mine = group.bulkhead("dep").acquire(max_wait=0)
        mine.__enter__()
if child:
    thread.join()
print("parent" if child else "child", bulkhead.in_flight, bulkhead.waiting, flush=True)
"""

COMPILED = """
async def stream(bulkhead):
    async with bulkhead:
        yield

def rows(bulkhead):
    with bulkhead:
        yield
"""

USING_COMPILED = """
import asyncio
from aiobulkhead import Bulkhead
import compiled

async def main():
    bulkhead = Bulkhead("dep")
    async with bulkhead:
        streams = [compiled.stream(bulkhead) for _ in range(3)]
        for stream in streams:
            await asyncio.ensure_future(anext(stream))
        for stream in streams:
            await asyncio.ensure_future(stream.aclose())
            print(bulkhead.in_flight)
        next(rows := compiled.rows(bulkhead))
        await asyncio.to_thread(rows.close)
        print(bulkhead.in_flight)
    print(bulkhead.in_flight)

asyncio.run(main())
"""


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=200, **options)


def test_child_gets_neither_a_lock_nor_a_slot_and_leaving_the_parents_block_frees_none():
    assert python("-c", FORKING).splitlines() == ["child 1 0", "parent 0 0"]


@pytest.mark.slow
def test_compiled_generators_free_one_slot_each_wherever_they_are_closed(tmp_path, monkeypatch):
    (tmp_path / "compiled.pyx").write_text(COMPILED)
    monkeypatch.setenv("CFLAGS", "-O0")
    python("-m", "Cython.Build.Cythonize", "-3", "--inplace", "compiled.pyx", cwd=tmp_path)
    assert python("-c", USING_COMPILED, cwd=tmp_path).split() == ["3", "2", "1", "1", "0"]
