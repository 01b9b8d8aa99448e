"""The typed configuration of a run. `workflows.resolution` resolves its defaults."""
