"""A script for serial PyClaw, which writes its frames to FOLDER."""

import sys

from clawpack.pyclaw.examples.acoustics_2d_variable import acoustics_2d_interface

claw = acoustics_2d_interface.setup(outdir=sys.argv[1], num_cells=(83, 61))
claw.tfinal, claw.num_output_times, claw.output_format = 0.3, 2, "ascii"
claw.run()
