"""Pages, tables and comparisons, made from the files of finished runs alone."""
