"""`python -m gpukernel` is the `gpukernel` command."""

import sys

from gpukernel.cli import main

if __name__ == "__main__":
    sys.exit(main())
