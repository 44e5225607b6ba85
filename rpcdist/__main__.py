"""`python -m rpcdist`."""

import sys

from rpcdist._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
