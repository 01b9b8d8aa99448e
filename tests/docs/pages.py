"""The pages of the manual, and the examples on them."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from markdown_it import MarkdownIt
from typer.main import get_command

from lesionkit.cli import app

ROOT = Path(__file__).parents[2]
WEIGHTS = ROOT / "weights"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *WEIGHTS.glob("*.md")]
CLI = get_command(app)
_SHELLS = ("sh", "bash", "shell", "")  # an indented block names no language


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str
    is_runnable: bool  # False after the comment <!-- not run: REASON -->

    def __str__(self):
        return f"{self.page.relative_to(ROOT).as_posix()}:{self.line}" + "-shipped" * bool(self.shipped_runs)

    @property
    def shipped_runs(self):
        """The names of the shipped run directories that the block uses."""
        return re.findall(r"\bweights/([\w-]+)", self.text)

    def list_commands(self):
        """Yield the arguments of each shell command, without variable assignments and redirections."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in _SHELLS else []
        for line in filter(re.compile(r"\b(lesionkit|curl|make|python|pytest) |^export ").search, lines):
            lexer = shlex.shlex(re.sub(r"\$\(.*?\)|\$\w+", "1", line), posix=True, punctuation_chars="|&;>")
            lexer.whitespace_split = True
            for is_operator, part in groupby(lexer, lambda word: set(word) <= set("|&;>")):
                words = [word.removesuffix("...") for word in part]
                while words and re.fullmatch(r"\w+=.*|do|time", words[0]):
                    del words[0]
                if words and not is_operator:
                    yield words


def list_blocks(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    return [
        Block(
            page, token.map[0] + 1, token.info.strip(), token.content, not previous.content.startswith("<!-- not run:")
        )
        for previous, token in zip(tokens[-1:] + tokens, tokens, strict=False)
        if token.type in ("fence", "code_block")
    ]


def list_examples(page, language):
    return [block.text for block in list_blocks(ROOT / "docs" / page) if block.language == language]


def get_options(command):
    return {name for option in command.params for name in (*option.opts, *option.secondary_opts) if name[:2] == "--"}
