"""Finding a data set's files, and reading their rows in each format."""
