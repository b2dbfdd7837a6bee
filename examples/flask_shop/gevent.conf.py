"""Payments may hold 30 of the 50 connections: 20 in calls, and 10 that wait for a slot."""

from gevent import monkey

monkey.patch_all()  # gunicorn patches in each worker, which is too late for an app that it preloads

worker_class = "gevent"
worker_connections = 50
preload_app = True
wsgi_app = "shop:create_app(max_limit=20, max_wait=0.5, max_waiting=10)"
