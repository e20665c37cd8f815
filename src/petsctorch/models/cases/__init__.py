"""The built-in cases of `petsctorch run`.

Each has the defaults `CELLS`, `END_TIME` and `TOLERANCE`, and `build(cells, **model_options)`.
An infinite `END_TIME` asks for the steady state.
"""
