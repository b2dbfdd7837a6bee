"""Following the quotas that a server states, and the ones that only its refusals show.

A request has a *scope*: its key, model, route and ids. What a reply says holds for its own scope,
and for others only on evidence.

claim.py     joins a request to the engine, and is the only module that reads a clock
host.py      finds what holds a request, and passes each reply to the next two
stated.py    learns from a reply's headers
unstated.py  learns from refusals that no header explains, and decides what the policy hears
account.py   the scopes of one key and model, and what is presumed of those not yet seen
sharing.py   decides which scopes spend the same quota
budget.py    one stated quota; `refills/` has a model for each way in which a quota comes back
throttle.py  a limit that no header states: pauses and pacing
"""

from .claim import Claim, follow
from .request import estimated_tokens

__all__ = ["Claim", "estimated_tokens", "follow"]
