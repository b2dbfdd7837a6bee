"""`endpoints=`: spreading the requests under one URL over several keys, deployments or replicas.

endpoint.py    what the user writes
address.py     the parts of a URL, and whether one is under another
directory.py   which endpoints a request may go to, and their names and bulkheads
forwarding.py  the request as an endpoint gets it, and the response as the caller does
call.py        a request's admission at one of them

No message here quotes a URL or a header's value, since any of them may hold a key.
"""
