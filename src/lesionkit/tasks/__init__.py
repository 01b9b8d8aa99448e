"""Everything that depends on the task: targets, loss, activation, decisions, metrics and output formats."""
