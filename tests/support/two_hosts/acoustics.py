"""A script for serial PyClaw, which writes its frames to FOLDER."""

import sys

from clawpack.pyclaw.examples.acoustics_2d_variable import acoustics_2d_interface

# On a smaller grid, --whole would leave the work to rank 0.
claw = acoustics_2d_interface.setup(outdir=sys.argv[1], num_cells=(131, 97))
claw.tfinal, claw.num_output_times, claw.output_format = 0.3, 2, "ascii"
claw.run()
