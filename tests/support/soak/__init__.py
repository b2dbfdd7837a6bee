"""Real traffic from tasks and threads while everything goes wrong, and checks that nothing leaks.

The run is split into rounds. After each, with the clients still open, nothing may be in flight or
waiting, every slot must be there to take, no task or thread may be left, and sockets must not have
piled up. Memory is the count of Python's allocated blocks at those moments. Once the clients are
closed, no task or socket at all may be left. Nor may the library log an error, or the run outlast
its deadline.
"""
