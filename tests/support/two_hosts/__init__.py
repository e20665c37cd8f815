"""The emulated hosts of `scripts/two-hosts`, its checks, and the programs that they run."""
