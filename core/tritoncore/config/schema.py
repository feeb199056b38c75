"""The messages and enums of `config.pbtxt`, as model_config.proto declares them."""

from tritoncore.config.model_config_pb2 import *  # noqa: F403
from tritoncore.config.pool import POOL as POOL
