from tritoncore.cli import serve
from tritoncore.cli.options import core_settings
from tritoncore.cli.parser import Parser


def parse(*flags):
    parser = Parser("tritoncore serve", "")
    serve.add_arguments(parser)
    return parser.parse_args(flags)


def settings_from(*flags):
    return core_settings(parse(*flags))
