"""``python -m gbtrees`` is the ``gbtrees`` command."""

import sys

from gbtrees.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
