"""What the tests and the benchmarks share: clocks, servers, workloads and the simulator."""
