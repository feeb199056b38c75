"""The default transport: gRPC over HTTP/2 (RFC 9113), spoken on the server's own event loop.

Bytes come in through `connection`, which has `parser` cut them into frames. `heads` reads a
call's headers with `fields`, and `messages` gathers its data. `calls` hands those to the service,
whose answers leave through `sender`. `keeper` decides how long a connection may live.
"""
