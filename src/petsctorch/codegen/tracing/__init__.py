"""Turn a torch function that treats each cell alike into a graph for one cell."""
