"""Each worker makes one call at a time, so only gaps between calls can keep it free."""

workers = 8
wsgi_app = "shop:create_app(min_limit=0, max_wait=0, timeout=0.5)"
