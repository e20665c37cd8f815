"""Plain torch: for any device and dtype, and the oracle of the faster kernels."""
