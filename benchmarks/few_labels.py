"""Score and CPU time of the default recipes and of `--preset quick`, from few labels and from more.

    python -m benchmarks.few_labels DATA --out runs/few --plot docs/few_labels.png

DATA holds LSP (as COCO keypoints), kangaroo, openfield, BCCD and WBC. Each run has a process and one thread, and its
time leaves out the validations. Runs that --out holds already are not repeated.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import stepcell
from stepcell.runtime.events import Busy
from stepcell.runtime.locate import locate
from stepcell.trainers.tasks import TASKS, trainer_spec

SEGMENT = f"{Path(__file__).resolve().parents[1]}/examples/segment.py:Segment"
QUICK, RESNET = {"preset": "quick"}, {"backbone.name": "resnet", "cache.cut": None, "steps": 200}
PLOTTED = {"LSP": "Pose on LSP: PCK", "kangaroo": "Detection of kangaroos: AP"}
COLOURS = {"default": "#d1495b", "--preset quick": "#66778a"}


class Case(NamedTuple):
    data: str
    labelled: int
    task: str
    score: str
    settings: dict[str, Any]
    other: dict[str, Any]
    """The settings that the default is compared with."""


def cases(data: Path, out: Path) -> Iterator[Case]:
    for count in (100, 1000):
        yield Case("LSP", count, "pose", "pck", {"data": first_people(data / "LSP", count, out)}, QUICK)
    for count, name in ((20, "train20"), (123, "train")):
        files = {"data": data / f"kangaroo/{name}.json", "val_data": data / "kangaroo/val.json"}
        yield Case("kangaroo", count, "detection", "ap", files, QUICK)
    yield Case("openfield", 104, "pose", "ap", {"data": data / "openfield"}, QUICK)
    splits = {"data": data / "BCCD", "train_split": "trainval", "val_split": "test"}
    yield Case("BCCD", 292, "detection", "ap", splits, QUICK)
    for count in (20, 270):
        yield Case("WBC", count, SEGMENT, "miou", {"data": first_cells(data / "WBC", count, out)}, RESNET)


def first_people(lsp: Path, count: int, out: Path) -> Path:
    """LSP with only its first training pictures."""
    if not (folder := out / f"LSP-{count}").exists():
        shutil.copytree(lsp / "annotations", folder / "annotations", copy_function=shutil.copyfile)
        (folder / "images").symlink_to((lsp / "images").resolve())
        [file] = folder.glob("annotations/*train.json")
        labels = json.loads(file.read_bytes())
        images = sorted(labels["images"], key=lambda image: image["id"])[:count]
        people = [person for person in labels["annotations"] if person["image_id"] <= images[-1]["id"]]
        file.write_text(json.dumps(labels | {"images": images, "annotations": people}), encoding="utf-8")
    return folder


def first_cells(wbc: Path, count: int, out: Path) -> Path:
    """WBC with every tenth cell to validate, and evenly spaced ones of the others to train."""
    if not (folder := out / f"WBC-{count}").exists():
        names = sorted(file.name for file in (wbc / "images").iterdir())
        others = [name for name in names if name not in names[::10]]
        for split, chosen in (("val", names[::10]), ("train", others[:: len(others) // count][:count])):
            for kind in ("images", "masks"):
                (folder / split / kind).mkdir(parents=True)
                for name in chosen:
                    shutil.copyfile(wbc / kind / name, folder / split / kind / name)
    return folder


def measure(case: Case, recipe: str, seed: int, run: Path) -> None:
    """Train in this process, and write the run's row beside its folder."""
    began: list[float] = []
    validating: list[float] = []

    def clock(event: stepcell.Event) -> None:
        if event == Busy("Validating"):
            began.append(time.process_time())
        elif isinstance(event, stepcell.Validated):
            validating.append(time.process_time() - began[-1])

    shutil.rmtree(run, ignore_errors=True)
    kind = locate(trainer_spec(case.task) if case.task in TASKS else case.task)
    settings = (
        case.settings | ({} if recipe == "default" else case.other) | {"seed": seed, "threads": 1, "out": run}
    )
    trainer = kind(stepcell.resolve(kind.config_class(), settings), [clock], quiet=True)
    row = {"data": case.data, "labelled": case.labelled, "recipe": recipe, "seed": seed}
    row |= {"score": trainer.fit().metrics[case.score], "preset": trainer.config.preset}
    row |= {"seconds": time.process_time() - sum(validating), "validation": sum(validating)}
    run.with_suffix(".json").write_text(json.dumps(row), encoding="utf-8")
    print(row, flush=True)


def summary(out: Path) -> dict[tuple[str, int, str], list[dict[str, Any]]]:
    """The rows in `out`, by data, labelled pictures and recipe."""
    groups: dict[tuple[str, int, str], list[dict[str, Any]]] = {}
    for row in (json.loads(file.read_bytes()) for file in sorted(out.glob("*.json"))):
        groups.setdefault((row["data"], row["labelled"], row["recipe"]), []).append(row)
    return dict(sorted(groups.items()))


def mean(rows: list[dict[str, Any]], name: str) -> float:
    return float(np.mean([row[name] for row in rows]))


def plot(out: Path, file: Path) -> None:
    from matplotlib.figure import Figure

    figure, groups = Figure(figsize=(9, 3.4), layout="constrained"), summary(out)
    for axes, (data, title) in zip(figure.subplots(1, len(PLOTTED)), PLOTTED.items(), strict=True):
        for recipe, colour in COLOURS.items():
            own = {
                count: rows for (name, count, kind), rows in groups.items() if (name, kind) == (data, recipe)
            }
            points = [(mean(rows, "seconds"), mean(rows, "score")) for rows in own.values()]
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=recipe)
            for count, point in zip(own, points, strict=True):
                text = f"{count:,} pictures: {point[1]:.2f}"
                axes.annotate(text, point, (-7, 5), textcoords="offset points", color=colour, ha="right")
        axes.margins(0.12, 0.15)
        axes.set(
            title=title, xlabel="Seconds of training on one CPU core", xlim=(-0.2 * axes.get_xlim()[1], None)
        )
        axes.set_xticks([tick for tick in axes.get_xticks() if 0 <= tick <= axes.get_xlim()[1]])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the runs' names, such as LSP-100-default-0")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs = []
    for case in cases(options.data, options.out):
        for recipe in ("default", "--preset quick" if case.other is QUICK else "ResNet"):
            for seed in range(options.seeds):
                run = options.out / f"{case.data}-{case.labelled}-{recipe.split()[-1]}-{seed}"
                if re.search(options.only, run.name) and not run.with_suffix(".json").exists():
                    runs.append((case, recipe, seed, run))
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=1) as pool:
        pool.starmap(measure, runs, chunksize=1)
    print(
        "| Data | Labelled | Recipe | Preset | Score | Each seed | CPU s | Validation, CPU s |\n"
        + "|---" * 8
        + "|"
    )
    for (data, count, recipe), rows in summary(options.out).items():
        each = ", ".join(f"{row['score']:.3f}" for row in rows)
        figures = f"{mean(rows, 'score'):.3f} | {each} | {mean(rows, 'seconds'):.0f} | {mean(rows, 'validation'):.0f}"
        print(f"| {data} | {count} | {recipe} | {rows[0]['preset']} | {figures} |")
    if options.plot:
        plot(options.out, options.plot)


if __name__ == "__main__":
    main()
