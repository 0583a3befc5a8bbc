"""The command line: `python cli.py <task> [verb] [flags]`, or `stepcell <task> ...` once installed."""

import os
import sys
import traceback
import typing
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":
    # This folder's bare `datasets` would hide Hugging Face's; src/stepcell holds the import names.
    sys.path[0] = str(Path(__file__).resolve().parent / "src")

from stepcell.runtime.blame import blame
from stepcell.runtime.errors import InputError, Interrupted, StepcellError, printable
from stepcell.runtime.locate import locate
from stepcell.runtime.process import environment, launch, signals, streams
from stepcell.runtime.redaction import redact
from stepcell.trainers.tasks import TASKS, config_class, trainer_spec

COMMANDS = {
    "models": ("[TASK]", "stepcell.trainers.models:models"),
    "compare": ("RUN...", "stepcell.trainers.diagnostics.compare:compare"),
    "doctor": ("[--device_target Ascend] [--ranks N]", "stepcell.trainers.doctor.command:doctor"),
}
VERBS = {
    "train": "fit",
    "eval": "evaluate",
    "predict": "predict",
    "export": "export",
    "check": "check",
    "find_lr": "find_lr",
    "replay": "replay",
    "convert": "stepcell.trainers.converting:convert",
}
"""A method of the trainer, or a function of the config."""
USAGE = f"""usage: {{program}} <task> [{"|".join(VERBS)}] [flags]
{os.linesep.join(f"       {{program}} {name} {usage}" for name, (usage, _) in COMMANDS.items())}

tasks:
{os.linesep.join(f"  {name:<15}{summary}" for name, summary in TASKS.items())}
  file.py:Class  Your own subclass of stepcell.Trainer (or module:Class)

The verb defaults to train. `{{program}} <task> <verb> --help` lists its flags."""


def dispatch(arguments: Sequence[str]) -> int:
    program = environment.program()
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE.format(program=program))
        return 0 if arguments else 2
    task, *rest = arguments
    if task in COMMANDS:
        locate(COMMANDS[task][1])(rest)
        return 0
    if task not in TASKS and ":" not in task:
        raise InputError(f"{task} is not a task. Choose {', '.join(TASKS)}, or give path/to/file.py:Class.")
    typed = rest.pop(0) if rest and not rest[0].startswith("-") else None
    if (verb := typed or "train") not in VERBS:
        raise InputError(f"{verb} is not a verb. Choose {', '.join(VERBS)}.")

    from stepcell.trainers.configs.flags import Flags
    from stepcell.trainers.configs.zoo.translating import split_flags

    # A built-in task's flags are read without its trainer, whose import of MindSpore takes seconds.
    if task in TASKS:
        trainer, kind = trainer_spec(task), config_class(task)
    else:
        trainer, kind = task, _config_class(task)
    flags = Flags(kind, f"{program} {task}", typed)
    rest, of_script = split_flags(kind.TASK, {name: flag.kind for name, flag in flags.flags.items()}, rest)
    given = flags.parse(rest) | of_script
    from stepcell.trainers.configs.layers import resolve  # only now, as NumPy would slow down --help

    config = resolve(kind, given, verb)
    if config.ranks > 1 and environment.world_size() == 1 and verb in ("train", "eval", "find_lr", "replay"):
        command = [sys.executable, str(Path(__file__).resolve()) if __name__ == "__main__" else "-mstepcell"]
        return launch.supervise([*command, *arguments], config.ranks, config.device_target)
    if ":" in VERBS[verb]:
        locate(VERBS[verb])(config)
    else:
        getattr(locate(trainer)(config), VERBS[verb])()
    return 0


def _config_class(task: str) -> typing.Any:
    trainer = locate(task)
    if not (isinstance(trainer, type) and issubclass(trainer, locate("stepcell.trainers.base:Trainer"))):
        raise InputError(f"{task} is not a subclass of stepcell.Trainer.")
    if missing := sorted(getattr(trainer, "__abstractmethods__", ())):
        raise InputError(f"{task} lacks the hook {' and '.join(missing)}. docs/tasks.md shows all three.")
    return trainer.config_class()  # type: ignore[attr-defined]


def main(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit code."""
    try:
        return dispatch(arguments)
    except Interrupted as error:
        print(printable(str(error)), file=sys.stderr)
        return error.exit_code
    except StepcellError as error:
        _print_error(str(error))
        return error.exit_code
    except Exception as error:
        if (message := blame(error)) and not os.environ.get("STEPCELL_TRACEBACK"):
            _print_error(message)
        else:
            print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return 1


def _print_error(message: str) -> None:
    """Further lines are indented, so that a line break in a name cannot pass for a message of ours."""
    print(printable(f"error: {message}".replace("\n", "\n  ")), file=sys.stderr)


def run() -> None:
    sys.stdout, sys.stderr = streams.lasting(sys.stdout), streams.lasting(sys.stderr)
    signals.watch()
    code = main(sys.argv[1:])
    # msrun takes a rank that does not sign off with the scheduler for one that crashed.
    signs_off = code == 0 and environment.world_size() > 1 and environment.SUPERVISED not in os.environ
    if signs_off or "mindspore" not in sys.modules:
        sys.exit(code)
    # MindSpore's own shut-down takes seconds, waits for ranks that have failed, and sometimes crashes.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    run()
