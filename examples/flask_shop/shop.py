"""A Flask shop whose /products stays up while the payments service behind /charge is slow.

Each .conf.py file here sets up one sort of gunicorn worker, and a bulkhead to suit. In this folder:

    PAYMENTS_URL=http://127.0.0.1:9000 gunicorn --config threads.conf.py

Needs flask, gunicorn, redis and requests. In the project's root, `python -m benchmarks.web_servers`
runs each of them with customers and a payments service, all on loopback.
"""

import math
import os

import requests
from flask import Flask

from aiobulkhead import Bulkhead, BulkheadFull
from aiobulkhead.redis import SharedLimit


def create_app(timeout=10, total=None, **settings):
    """`settings` are for each worker's own bulkhead, and `total` caps all the workers together."""
    app = Flask(__name__)
    payments_url = os.environ["PAYMENTS_URL"]
    if total is not None:
        settings["shared"] = SharedLimit.from_url(os.environ["REDIS_URL"], "payments", total=total)
    payments = Bulkhead("payments", **settings)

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
