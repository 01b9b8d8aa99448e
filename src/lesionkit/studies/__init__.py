"""Studies: the TOML files that declare a results table, their output directory, and the table writers."""
