"""Layout detection, and one reader per layout that turns a directory into a `Dataset`."""
