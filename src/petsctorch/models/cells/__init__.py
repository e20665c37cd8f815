"""Many independent stiff systems."""
