from ._errors import SingularBlockError as SingularBlockError
