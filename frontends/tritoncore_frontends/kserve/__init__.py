"""KServe v2 with Triton's extensions: the REST routes and the gRPC service."""
