"""Block-tridiagonal systems along the lines of a grid."""
