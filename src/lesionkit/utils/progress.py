"""The `lesionkit` logger and progress bars. By default both write to standard error."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator

logger = logging.getLogger("lesionkit")


class _DefaultHandler(logging.Handler):
    """Writes to the current `sys.stderr`, unless one of the application's handlers prints the same record."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        if _is_main_process() and all(getattr(h, "stream", None) not in (sys.stderr, sys.stdout) for h in handlers):
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_DefaultHandler())
logger.setLevel(logger.level or logging.INFO)


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def should_show_progress_bar() -> bool:
    return _is_main_process() and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Iterate over `items`, and show a progress bar if standard error is a terminal."""
    if total < 2 or not should_show_progress_bar():
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, description, total=total, console=Console(stderr=True), transient=True))
