"""Copy the documentation to the site's `docs_dir` in the repository's layout, so that links out of docs/ resolve."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAGING_DIRECTORY = ROOT / "build/docs"
SOURCE_PATTERNS = ("*.md", "LICENSE", "docs/**/*.*", "weights/*.md")


def unescape_pipes(markdown: str) -> str:
    """Unescape `|` in the code spans of table rows. GitHub requires the backslash, and Python-Markdown prints it."""
    return "".join(
        re.sub(r"`[^`]*`", lambda span: span[0].replace(r"\|", "|"), line) if line.startswith("|") else line
        for line in markdown.splitlines(keepends=True)
    )


def main() -> None:
    shutil.rmtree(STAGING_DIRECTORY, ignore_errors=True)
    for source_path in (path for pattern in SOURCE_PATTERNS for path in ROOT.glob(pattern)):
        target_path = STAGING_DIRECTORY / source_path.relative_to(ROOT)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if source_path.suffix == ".md":
            target_path.write_text(unescape_pipes(source_path.read_text("utf-8")), "utf-8")
        else:
            shutil.copyfile(source_path, target_path)


if __name__ == "__main__":
    main()
