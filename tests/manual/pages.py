"""What the manual tells a reader to type: the blocks of its pages, and the commands in the examples' docstrings."""

import ast
import re
import shlex
from contextlib import suppress
from pathlib import Path

import attrs
from commands import ROOT
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*.py"))]
KINDS = {"sh": "sh", "bash": "sh", "python": "python", "yaml": "yaml"}
SHOWN = ("", "json", "text")
"""The tags of blocks that show a layout or an output, and are not run."""

_COMMAND = re.compile(
    r"^\s*(?:\$ |>>> |(?:\w+=\S* )*(?:python3?|stepcell|pip|make|msrun|srun) )|cli\.py \w", re.M
)
_PLACEHOLDER = re.compile(r"<\w+>|\[[A-Z]+\]|[A-Z]+\.\.\.")


@attrs.frozen
class Step:
    """One shell command, or one block of Python or YAML."""

    page: Path
    block: int
    """The line on which its block opens."""
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def steps_of(page):
    return _of_example(page) if page.suffix == ".py" else _of_markdown(page)


def _of_markdown(page):
    steps = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type not in ("fence", "code_block"):
            continue
        tag, block = token.info.strip(), token.map[0] + 1
        if KINDS.get(tag) == "sh":
            steps += [Step(page, block, block + line, "sh", text) for line, text in _commands(token.content)]
        elif tag in KINDS:
            steps.append(Step(page, block, block + 1, KINDS[tag], token.content))
        elif tag not in SHOWN or (tag != "json" and _holds_code(token.content)):
            steps.append(Step(page, block, block + 1, "mistagged", token.content))
    return steps


def _of_example(page):
    """A command stands on a line of its own, or between backticks."""
    docstring = ast.get_docstring(ast.parse(page.read_text(encoding="utf-8")), clean=False) or ""
    return [
        Step(page, 1, line, "sh", command)
        for line, text in enumerate(docstring.splitlines(), 1)
        for command in re.findall(r"(?:^\s*|`)(python [^`]+)", text)
    ]


def _commands(block):
    """Each command on one line and without its comment, after the number of the line on which it starts."""
    for found in re.finditer(r"^(?:.*\\\n)*.+", block, re.M):
        text = re.sub(r"\s*\\\n\s*", " ", found[0])
        words = shlex.split(text, comments=True)
        if words:
            bare = re.sub(r"\s+#[^'\"]*$|\s{2,}#.*", "", text).strip()
            assert shlex.split(bare) == words, f"Put two spaces before the comment in: {text}"
            yield block.count("\n", 0, found.start()) + 1, bare


def _holds_code(block):
    """A synopsis, such as `stepcell <task>`, is none."""
    if any(_COMMAND.search(line) and not _PLACEHOLDER.search(line) for line in block.splitlines()):
        return True
    with suppress(SyntaxError):
        code = (ast.Call, ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef)
        return any(isinstance(node, code) for node in ast.walk(ast.parse(block)))
    return False


@attrs.frozen
class Call:
    """A command's words, as stepcell's command line takes them."""

    words: list[str]
    task: str | None = None
    """None where another program is called."""
    verb: str | None = None

    @classmethod
    def of(cls, text):
        words = shlex.split(text)
        if "cli.py" not in words and words[0] != "stepcell":
            return cls(words)
        task, verb, *_ = [*words[words.index("cli.py") + 1 if "cli.py" in words else 1 :], "--", "--"]
        if "--help" in words or task in ("models", "compare", "doctor"):
            return cls(words)
        return cls(words, task, "train" if verb.startswith("-") else verb)

    def flag(self, name):
        return self.words[self.words.index(name) + 1] if name in self.words else None
