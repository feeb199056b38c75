"""`python -m tritoncore` is the `tritoncore` command."""

import sys

from tritoncore.cli import main

if __name__ == "__main__":
    sys.exit(main())
