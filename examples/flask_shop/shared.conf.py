"""Each worker keeps threads free, and payments gets at most 14 calls from both. Needs REDIS_URL."""

workers = 2
threads = 16
wsgi_app = "shop:create_app(max_limit=10, max_wait=0, total=14)"
