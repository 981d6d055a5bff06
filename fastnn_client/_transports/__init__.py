"""Connections to servers, and the choice among replicas.

Foreign exceptions are translated here and go no further.

Everything from here up is written once, as coroutines. Under asyncio they suspend. For the
blocking client the sockets and channels at the bottom block instead, so the same coroutines run
to their end in one step and need no event loop.
"""
