"""KServe v2 over gRPC, with Triton's extensions.

A request passes through a transport (`http2` or `aio`), `service`, `inference` or `stream`, and
`decoding`; its response through `encoding`.
"""
