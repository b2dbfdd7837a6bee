"""Following the quotas that a server states in its responses' headers.

headers.py reads them and request.py sizes a request. A `Budget` follows one quota, an `Account`
has the budgets of one API key and model, and a `Claim` joins a request to its account and to the
engine. Only claim.py reads a clock.
"""

from .claim import Claim, follow

__all__ = ["Claim", "follow"]
