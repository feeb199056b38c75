"""An HTTP/1.1 server that knows nothing of KServe.

`listener` accepts a `connection`, whose `reader` collects each request as an `Exchange` that
`routing` has admitted. `asgi_app` makes the same exchanges from any ASGI server, and `asgi_routes`
hands one to any ASGI app.
"""
