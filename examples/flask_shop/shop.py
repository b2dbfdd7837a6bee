"""A Flask shop whose /products stays up while the payments service behind /charge is slow.

Each .conf.py file here sets up one sort of gunicorn worker, and a bulkhead to suit. In this folder:

    PAYMENTS_URL=http://127.0.0.1:9000 gunicorn --config threads.conf.py

Needs flask, gunicorn and requests. `python -m benchmarks.web_servers`, in the project's root, runs
each of them with customers and a payments service, all on loopback.
"""

import atexit
import math
import os

import requests
from flask import Flask

from aiobulkhead import Bulkhead, BulkheadFull


def create_app(timeout=10, total=None, **settings):
    """`settings` are for each worker's own bulkhead, and `total` caps all the workers together."""
    app = Flask(__name__)
    payments_url = os.environ["PAYMENTS_URL"]
    payments = Bulkhead("payments", shared=total and shared_cap(total), **settings)

    @app.post("/charge")
    def charge():
        with payments:
            reply = requests.post(payments_url, timeout=timeout)
            reply.raise_for_status()  # inside the block, so that the bulkhead sees a 429 or a 503
        return reply.json()

    @app.get("/products")
    def products():
        return ["tea", "coffee"]

    @app.errorhandler(BulkheadFull)
    def busy(refusal):
        seconds = math.ceil(refusal.retry_after or 1)
        return {"error": f"{refusal.name} is busy"}, 503, {"Retry-After": seconds}

    @app.errorhandler(requests.Timeout)
    def timed_out(error):
        return {"error": "payments did not answer"}, 504

    return app


def shared_cap(total):
    from redis import Redis

    from aiobulkhead.redis import SharedLimit

    redis = Redis.from_url(os.environ["REDIS_URL"], socket_timeout=5)
    shared = SharedLimit(redis, "payments", total=total)
    shared.__enter__()  # for the life of the worker
    atexit.register(shared.__exit__)
    return shared
