"""Nothing in a page gets past the manual's test unseen, and a step that does no work does not pass."""

import re

import pytest
import rules
from evidence import require_work
from pages import PAGES, Call, steps_of
from reader import Reader

from stepcell.runtime.errors import InputError


@pytest.fixture
def follow(tmp_path):
    """Runs a page of the given text."""

    def run(text):
        (page := tmp_path / "new.md").write_text(text)
        with Reader(page, tmp_path) as reader:
            for step in reader.steps:
                reader.follow(step)

    return run


def test_every_block_of_the_manual_is_tagged_and_every_example_has_a_command():
    assert not [str(step) for page in PAGES for step in steps_of(page) if step.kind == "mistagged"]
    assert not [page.name for page in PAGES if page.suffix == ".py" and not steps_of(page)]


def test_every_rule_is_needed():
    commands = [step.text for page in PAGES for step in steps_of(page) if step.kind == "sh"]
    commands += [f"{command} --config" for command in rules.CONFIG_COMMANDS.values()]
    patterns = [*rules.SKIPS, *rules.CUTS, *rules.SMALLER]
    assert not [pattern for pattern in patterns if not any(re.search(pattern, text) for text in commands)]


@pytest.mark.parametrize(
    "text",
    [
        "```\npython cli.py pose\n```",
        "```text\n$ ls\n```",
        "```\nstepcell.load('imdn-x4')\n```",
        "```console\nls\n```",
        "Indented:\n\n    stepcell models",
        "- In a list:\n\n  ~~~\n  A=1 stepcell models\n  ~~~",
    ],
)
def test_code_under_another_tag_fails(follow, text):
    with pytest.raises(pytest.fail.Exception, match="would not be run"):
        follow(text)


def test_commands_are_joined_and_lose_only_their_comments(tmp_path):
    (page := tmp_path / "new.md").write_text("Text\n\n```sh\n# no\na '#1' \\\n    b    # it's\n\nc # d\n```")
    assert [(step.line, step.text) for step in steps_of(page)] == [(5, "a '#1' b"), (8, "c")]


def test_only_the_length_of_a_training_run_is_cut():
    typed = "python cli.py pose --input_size '[64, 64]' --epochs 9 --lr 1"
    assert rules.cut_command(typed) == "python cli.py pose --input_size '[64, 64]' --lr 1 --steps 2"
    assert rules.cut_command("python cli.py pose eval --data LSP") == "python cli.py pose eval --data LSP"


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        (
            "python cli.py pose --data unheard_of",
            AssertionError,
            r"unheard_of\..*STAND_INS in .*stand_ins\.py",
        ),
        ("python cli.py pose --no_such_flag 1", AssertionError, "exit code 2"),
        ("python cli.py pose --device_target Ascend --no_such_flag 1", InputError, "not a setting"),
        ("true", AssertionError, "printed nothing and wrote nothing"),
    ],
)
def test_a_faulty_command_fails(follow, command, error, message):
    with pytest.raises(error, match=message):
        follow(f"```sh\n{command}\n```")


@pytest.mark.parametrize(
    "verb", ["", "eval", "check", "export", "find_lr", "replay", "convert --format coco"]
)
def test_a_verb_that_only_exits_well_fails(verb):
    with pytest.raises(AssertionError):
        require_work(Call.of(f"python cli.py pose {verb}"), "done", [])


@pytest.mark.slow
def test_python_blocks_share_their_names_and_a_bare_definition_fails(follow):
    with pytest.raises(AssertionError, match="Nothing puts helper to work"):
        follow("```python\none = 1\n```\n\n```python\ndef helper(x=one): ...\n```")
