"""Tell a benchmark that cannot run on this installation from one that is broken."""


class CannotRunHereError(Exception):
    """This installation lacks something that a benchmark needs."""


def require_real_petsc(asker: str) -> None:
    """Refuse unless PETSc works in real doubles. This starts MPI."""
    from petsctorch.bridge.scalars import require_real_doubles

    try:
        require_real_doubles(asker)
    except NotImplementedError as error:
        raise CannotRunHereError(str(error)) from None
