import sys

from dagtest.cli import main

sys.exit(main())
