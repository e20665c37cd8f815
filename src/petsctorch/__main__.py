import sys

from petsctorch.cli.main import main

sys.exit(main())
