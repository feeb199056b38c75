"""Generated from inference.proto by scripts/generate_protos.py."""

import tritoncore.config.model_config_pb2  # noqa: F401
from tritoncore.config.pool import define_messages

define_messages(globals())
