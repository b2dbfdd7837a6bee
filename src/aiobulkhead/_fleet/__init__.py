"""The parts of `SharedLimit`: a bulkhead's lease, and the ledger of all leases in Redis."""
