"""The parts of the gRPC interceptors."""
