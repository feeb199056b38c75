"""gRPC over HTTP/2 (RFC 9113) on the server's own event loop, for any service that fits `calls`.

Bytes come in through `connection`, which has `parser` cut them into frames. `headers` reads a
call's headers, and `messages` gathers its data. `call_streams` hands those to the service, whose
answers leave through `sender`. `lifetime` decides how long a connection may live.
"""
