"""Makes `python -m nkern` the same as the `nkern` command."""

import sys

from nkern.tools.command import main

if __name__ == "__main__":
    sys.exit(main())
