"""Calls that any one of several bulkheads may take, such as a request with several endpoints.

options.py   such a call, and what it would need at each bulkhead
averages.py  how fast and how reliable each has been
health.py    whether it is down, and how it is brought back
choice.py    which of them can take the call, and which is best
balancer.py  the one queue in which such calls wait
"""
