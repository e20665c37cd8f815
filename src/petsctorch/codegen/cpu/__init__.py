"""The CPU's vector language, its compiler, the disk cache and threads."""
