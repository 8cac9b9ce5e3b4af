"""`python -m stagec`."""

import sys

from stagec.cli import main

sys.exit(main())
