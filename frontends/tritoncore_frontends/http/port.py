"""What the requests on one port share, whichever transport carries them."""

import argparse
from collections.abc import Sequence

from tritoncore.api import ServerApi
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.http.exchange import Endpoint, HttpError
from tritoncore_frontends.http.routing import Router


class Port:
    def __init__(
        self,
        server: ServerApi,
        endpoints: Sequence[Endpoint],
        access: Access,
        options: argparse.Namespace,
    ) -> None:
        self.server = server
        self.router = Router(endpoints, access, options.http_allowed_origin or ())
        self.max_body_size: int = options.http_max_input_size
        self.max_header_size: int = options.http_max_header_size
        self.read_timeout: float = options.http_header_timeout_secs
        self.write_timeout = server.settings.stalled_reader_timeout_secs
        self.is_leaving = False
        """Whether the server is stopping, so that each response is its connection's last."""

    def check_header_size(self, size: int) -> None:
        if size > self.max_header_size:
            raise HttpError(
                "the request's headers are larger than the limit of "
                f"{self.max_header_size} bytes (--http-max-header-size)",
                431,
            )

    def timed_out(self, part: str) -> HttpError:
        return HttpError(
            f"gave up waiting for the request's {part} after {self.read_timeout:g} s "
            "(--http-header-timeout-secs)",
            408,
        )
