"""The parts of `SharedLimit`: leases, their renewer, and the ledger of all leases in Redis."""
