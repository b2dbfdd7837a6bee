"""What a process's part of a fleet's quota takes back from a late refund. No Redis, no clock."""

import pytest

from aiobulkhead import Quota
from aiobulkhead._fleet.holder import LeaseHolder
from aiobulkhead._fleet.ledger import Terms
from aiobulkhead._fleet.quota import WHOLE, QuotaLease

QUOTA = Quota(1000, per=10, unit="tokens")


def renew(lease, now, share, drawn=0, elsewhere=0, contended=False):
    balance = lease.ask(now, starved=False)["balance"] + drawn
    grant = {"share": int(share * WHOLE), "balance": balance, "rate": 100, "burst": 1000}
    lease.accept(grant | {"elsewhere": elsewhere, "contended": contended}, now, now)


def having_paid(cost, share):
    holder = LeaseHolder(None, lambda holder: None)
    holder.enrolled = True
    lease = QuotaLease(holder, "quota", Terms(60, strict=False), QUOTA)
    renew(lease, 0, share, drawn=share * 1000)
    lease.spend(cost, 0)
    return lease


def refunded(lease, amount, now):
    """The tokens that it gains, in its own bucket or in the ledger's pool."""
    before = lease.ask(now, starved=False)
    lease.refund(amount, 0, now)
    after = lease.ask(now, starved=False)
    return pytest.approx(after["tokens"] - before["tokens"] + before["balance"] - after["balance"])


@pytest.mark.parametrize(
    ("seconds", "then_spent", "refund"), [(0, 0, 1000), (4, 0, 600), (4, 400, 600), (10, 1000, 0)]
)
def test_refund_is_what_the_refill_has_not_replaced(seconds, then_spent, refund):
    lease = having_paid(1000, share=1)
    lease.spend(then_spent, seconds)
    assert refunded(lease, 1000, seconds) == refund


def test_refund_that_no_longer_fits_its_share_goes_to_the_pool():
    lease = having_paid(900, share=1)
    renew(lease, 0, share=0.1)
    assert refunded(lease, 800, 1) == 800


@pytest.mark.parametrize(("contended", "elsewhere", "refund"), [(True, 0, 100), (False, 900, 0)])
def test_refund_to_a_full_share_counts_only_while_others_keep_the_fleets_bucket_empty(
    contended, elsewhere, refund
):
    lease = having_paid(100, share=0.1)
    for second in range(20):
        renew(lease, second, share=0.1, elsewhere=elsewhere, contended=contended)
    assert refunded(lease, 100, 19) == refund
