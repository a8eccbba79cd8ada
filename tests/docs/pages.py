"""The README and the manual, as blocks of code, links and anchors.

An HTML comment on the line before a block, which readers do not see, tells the tests about it:

    <!-- not run: REASON -->   its commands are only parsed
    <!-- makes: PATH ... -->   these exist afterwards
    <!-- prints -->            the block before printed these lines, whatever their numbers
    <!-- serves -->            its command goes on running, for the `curl` of later blocks
    <!-- answers -->           the block before printed JSON with these keys and classes
"""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    mark: str
    detail: str

    @property
    def file_name(self):
        """A block that opens with a comment such as `# mine.py` is saved under that name."""
        found = re.match(r"# ([\w.]+\.(?:py|toml))\n", self.code)
        return found and found[1]


def read(page):
    return (ROOT / page).read_text("utf-8")


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(read(page))


def blocks(page):
    tokens = _tokens(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            comment = before.content.strip() if before.type == "html_block" else ""
            mark, _, detail = comment.removeprefix("<!--").removesuffix("-->").partition(":")
            place = f"{page}:{token.map[0] + 1}"
            yield Block(place, token.info, token.content, mark.strip(), detail.strip())


def commands(code):
    """Each line of a shell script, as words."""
    lines = code.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def code_spans(page):
    return [each.content for each in _inline(page) if each.type == "code_inline"]


def links(page):
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in _inline(page))
    return [target for target in targets if target]


def anchors(page):
    """As GitHub names them."""
    tokens = _tokens(page)
    titles = (tokens[n + 1].content for n, each in enumerate(tokens) if each.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
