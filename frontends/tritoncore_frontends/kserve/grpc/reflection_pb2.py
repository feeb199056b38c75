"""Generated from reflection.proto by scripts/generate_protos.py."""

from tritoncore.config.pool import define_messages

define_messages(globals())
