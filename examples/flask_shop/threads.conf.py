"""Payments may hold 10 of the 16 threads. Nobody waits for a slot: that holds a thread too."""

threads = 16
wsgi_app = "shop:create_app(max_limit=10, max_wait=0)"
