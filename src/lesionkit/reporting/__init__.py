"""HTML pages, plots and summary text for runs and datasets. Never imports torch."""
