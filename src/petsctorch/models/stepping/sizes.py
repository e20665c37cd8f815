"""The default absolute tolerance: `rtol` times each species' own size, whatever its unit.

- A species that fades keeps FADED of the largest size that it had, so decays come to an end.
- One that is zero has no size. The step in which it appears is a trial that gives it one, and is
  then taken again in parts. If the species turns out far smaller than assumed, so is the next try.
- None is held to less than the rounding of the terms in its rate, which may cancel. Those
  include its forcing at any time.
"""

FADED = 1e-6
# A species has appeared if one step multiplies its size by this.
APPEARS = 1e3
# An assumed size may exceed the true one by this factor.
OVERESTIMATE = 30.0
ROUNDING = 2.0**-46
# Keeps 0 / 0 out of the error of a species that stays zero.
LEAST = 1e-300
