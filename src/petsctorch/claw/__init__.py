"""The PyClaw back end."""
