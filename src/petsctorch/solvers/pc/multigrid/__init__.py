"""The Multigrid preconditioner: its levels, where they lie among the ranks, and its cycle."""
