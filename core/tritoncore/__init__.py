"""A Triton-compatible inference server. `Server` embeds it; `tritoncore.backend` extends it."""

from typing import TYPE_CHECKING, Any

from tritoncore.errors import Code, ServingError

if TYPE_CHECKING:
    from tritoncore.server import Server

__all__ = ["Code", "Server", "ServingError"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing one small module does not import the whole engine.
    if name == "Server":
        from tritoncore.server import Server

        return Server
    raise AttributeError(f"module 'tritoncore' has no attribute '{name}'")
