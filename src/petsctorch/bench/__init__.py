"""One file per benchmark, with its baseline. Files that start with `_` serve them."""
