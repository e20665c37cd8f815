import sys

import pytest
from support.launch import ROOT, launch

# The C library unmaps these arrays as they are freed, and overwrites smaller ones.
UNFORGIVING = {"MALLOC_MMAP_THRESHOLD_": 1 << 17, "MALLOC_PERTURB_": 85}


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_is_kept_alive_or_its_use_raises(ranks):
    program = (sys.executable, "-P", "-X", "faulthandler", ROOT / "tests/support/lifetimes.py")
    assert launch(*program, ranks=ranks, env=UNFORGIVING).stdout.count("survived") == ranks
