#!/usr/bin/env python3
"""`petsctorch memory` from a checkout: mpiexec -n 4 python scripts/memory_report.py sim.py ARGS"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Not first: the script's own folder will take that place.
    sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "src"))
    from petsctorch.cli.main import main

    sys.argv.insert(1, "memory")
    sys.exit(main())
