"""Set up a block preconditioner from the options database, and look at it."""

from petsc4py import PETSc

from support.matrices import gathered, scattered


def set_up(mat, kind="python", name="BlockJacobi", **options):
    PETSc.Options()["pc_python_type"] = f"petsctorch.{name}"
    for option, value in options.items():
        PETSc.Options()[f"pc_torch_{option}"] = value
    pc = PETSc.PC().create()
    pc.setOperators(mat)
    pc.setType(kind)
    pc.setFromOptions()
    pc.setUp()
    return pc


def applied(pc, values, transpose=False):
    x = scattered(values, pc.getOperators()[0])
    y = x.duplicate()
    (pc.applyTranspose if transpose else pc.apply)(x, y)
    return gathered(y)


def view_of(pc, folder):
    viewer = PETSc.Viewer().createASCII(str(folder / "view"))
    pc.view(viewer)
    viewer.destroy()
    PETSc.COMM_WORLD.barrier()
    text = (folder / "view").read_text()
    PETSc.COMM_WORLD.barrier()  # The next view overwrites the file.
    return text
