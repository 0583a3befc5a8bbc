"""What each verb does, from top to bottom."""

import math
import time
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from mindspore import nn

from stepcell.kernels.comparison import compare_outputs
from stepcell.kernels.fastpath import stock_operators
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.events import Busy, Listing, Result, Validated
from stepcell.runtime.export.formats import FORMATS, export_model, write_checkpoint
from stepcell.runtime.io.files import to_json, write_text
from stepcell.runtime.io.folder import RESULT, RUN_FILES
from stepcell.runtime.metric import Scores
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.process import signals
from stepcell.runtime.redaction import anonymous
from stepcell.runtime.reporting import trackers
from stepcell.runtime.reporting.lines import DETAILS
from stepcell.runtime.reporting.records import SAMPLES
from stepcell.runtime.samples import Split
from stepcell.runtime.turns import turn
from stepcell.trainers.configs import sharing
from stepcell.trainers.configs.network import onnx_inputs
from stepcell.trainers.diagnostics import blackbox, lr_search
from stepcell.trainers.diagnostics import check as checks
from stepcell.trainers.diagnostics.gradients import check_gradients
from stepcell.trainers.engine import validation
from stepcell.trainers.engine.assembly import uses_fast_path
from stepcell.trainers.engine.callbacks import Callbacks, Control
from stepcell.trainers.engine.loop import Loop, Poll
from stepcell.trainers.engine.monitor import Monitor
from stepcell.trainers.engine.parts import Fitted, Parts
from stepcell.trainers.engine.rehearsal import rehearse
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.engine.run import Run, find_checkpoint, header
from stepcell.trainers.engine.session import Session
from stepcell.trainers.engine.stock_callbacks import as_callbacks
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict, zoo_checkpoint


def fit(parts: Parts, session: Session, callbacks: Sequence[Any]) -> tuple[Result, Fitted]:
    began, hooks, config = time.monotonic(), parts.hooks, parts.hooks.config
    output, emit = session.output, session.emit
    if not config.resume:
        output.reserve(RUN_FILES)
    if config.logger:
        with about("--logger"):
            trackers.require(config.logger)
    loader, val = parts.loader(), parts.split("val")
    if config.schedule.name == "plateau" and val is None:
        raise InputError("--schedule.name plateau: follows the validation, and this task has none.")
    checkpoint = find_checkpoint(output) if config.resume else None
    progress = Progress(**checkpoint.notes["progress"]) if checkpoint else Progress()
    progress.fine_tuned |= checkpoint is None and bool(config.TASK and parts.file and parts.file.architecture)
    assembly, loss = parts.assemble(loader, progress, fresh=checkpoint is None)
    validator = None if val is None else parts.validator(parts.network(), loss, assembly.cache)
    steering = as_callbacks([*hooks.build_callbacks(), *callbacks], output.stack)
    model = sharing.describe(parts.task, type(hooks), config, hooks.facts, progress.fine_tuned)
    run = Run(config, output, emit, assembly, validator, type(hooks), model, progress, len(loader.sampler))
    run.begin(checkpoint, hooks.total_steps)
    rows = header(config, parts.device, assembly, loader, val, hooks.total_steps)
    emit(Listing(parts.task, rows | onnx_inputs(config) | {"out": str(output.path)}))
    output.upload()
    if config.weights and checkpoint is None:
        run.validate()  # The start is the score to beat.
    elif validator is not None and progress.step < hooks.total_steps:
        rehearse(parts, validator, assembly.weights(), loader)
    if progress.step < hooks.total_steps:
        assembly.fill_cache(emit)
    box = blackbox.BlackBox(assembly, loader, output, run.keep_apart, run.command)
    monitor = Monitor(config, loader, hooks.total_steps, emit, box)
    epoch = loader.steps_per_epoch(config.accumulate, hooks.total_steps)
    control = Control(
        assembly, progress, output.ranks, output.path, hooks.total_steps, epoch, val is not None
    )
    loop = Loop(
        config,
        assembly,
        loader,
        progress,
        hooks.total_steps,
        monitor,
        emit,
        Callbacks(steering, control),
        run,
    )
    with signals.deferred() as stops:
        poll = Poll(config, output.ranks, stops, began)
        complete = loop.train(poll)
        result = run.finish() if complete else run.pause(poll.signal, loop.total)
    return result, Fitted(config, run.model(), assembly.weights(), output.path)


def evaluate(parts: Parts, session: Session) -> Result:
    config, network, origin = parts.hooks.config, parts.trained("eval"), parts.hooks.origin
    if not (config.data or config.data_url or config.val_data or origin):
        raise InputError("eval: the weights name no validation data. Give --val_data or --data.")
    session.output.reserve([RESULT, SAMPLES, DETAILS, validation.SCORES, validation.WORST])
    validator = parts.validator(network, half=True)
    session.emit(Listing(parts.task, {"device": str(parts.device), "val": validator.samples.describe()}))
    session.emit(Busy("Evaluating"))
    scores, files = validator.examine()
    session.emit(Validated(0, scores, best=False))
    validation.warn_if_beaten(validator.metric, scores)
    return session.output.report(scores, origin.step if origin else 0, files=files)


def export(parts: Parts, session: Session) -> list[Path]:
    hooks, config, output = parts.hooks, parts.hooks.config, session.output
    if config.format not in (*FORMATS, "pth"):
        raise InputError(f"--format {config.format}: export writes {', '.join(FORMATS)} or pth.")
    if config.dynamic and config.format != "onnx":
        raise InputError(f"--dynamic true: is for --format onnx, not {config.format}.")
    if config.zoo_names and config.format != "ckpt":
        raise InputError(f"--zoo_names true: is for --format ckpt, not {config.format}.")
    network = parts.trained("export")
    output.reserve([f"model.{config.format}", "model.json"])
    predictor = hooks.build_predictor(network)
    description = anonymous({"task": parts.task, **hooks.facts, **predictor.describe()})
    session.emit(Busy("Exporting"))
    with output.staging() as folder:
        if config.format == "pth":
            published, arrays = state_dict(network, config)
            write_pytorch(folder / "model.pth", arrays, published.wrapper)
            write_text(folder / "model.json", to_json(description, 2))
            rows = {
                "tensor names": published.title,
                **({"under the key": published.wrapper} if published.wrapper else {}),
            }
        elif config.zoo_names:
            published, arrays = zoo_checkpoint(network, config)
            write_checkpoint(folder / "model.ckpt", arrays)
            write_text(folder / "model.json", to_json(description, 2))
            rows = {"tensor names": published.title}
        else:
            rows = _export_graph(parts, network, predictor, folder, description)
    session.emit(Listing("export", rows))
    return output.deliver([])


def _export_graph(
    parts: Parts, network: nn.Cell, predictor: Predictor, folder: Path, description: dict[str, Any]
) -> dict[str, str]:
    config, rows = parts.hooks.config, {}
    samples = parts.singly(parts.split("val") or parts.hooks.samples("train"))
    example = predictor.example(validation.validation_sample(samples, 0))
    if uses_fast_path(config, parts.device):
        with turn(), about("--fast_kernels true:", "Pass --fast_kernels false."):
            gap = compare_outputs(network, example, parts.device.threads, predictor.difference)
        rows["largest difference on the fast path"] = f"{gap:.2g}"
    with turn(), stock_operators(network):
        arguments = (network, example, config.format, folder, description, parts.network)
        exported = export_model(
            *arguments,
            difference=predictor.difference,
            dynamic=config.dynamic,
            resizable=predictor.resizable,
            nms=predictor.nms,
        )
    proved = ", ".join("x".join(map(str, shape)) for shape in exported.shapes)
    return {"proved at": proved, "largest difference from the network": f"{exported.difference:.2g}", **rows}


def check(parts: Parts, session: Session) -> Result:
    session.output.reserve([RESULT, SAMPLES, DETAILS])
    splits = {name: found for name in typing.get_args(Split) if (found := parts.split(name)) is not None}
    if rows := onnx_inputs(parts.hooks.config):
        session.emit(Listing(parts.task, rows))
    session.emit(Busy("Reading the data"))
    checks.refuse(checks.audit(splits, session.emit))
    loader, metric = parts.loader(), parts.metric() if "val" in splits else None
    predictor = parts.hooks.build_predictor(parts.network())
    scores, errors = checks.ideal_scores(predictor, metric, parts.singly(splits["val"]) if metric else None)
    pictures = checks.augmented(loader)
    assembly, loss = parts.assemble(loader, Progress(), fresh=True)
    if "val" in splits:
        session.emit(Busy("Trying the validation"))
        rehearse(parts, parts.validator(parts.network(), loss), assembly.weights(), loader, seconds=math.inf)
    assembly.fill_cache(session.emit, [index for _, index in loader.picks(0)])
    session.emit(Busy("Taking gradients"))
    errors += check_gradients(assembly, loader.batch(0), parts.hooks.config, session.emit)
    scores = attrs.evolve(scores, pictures=pictures)
    return session.output.report(scores, 0, "training samples, as the network gets them", errors)


def find_lr(parts: Parts, session: Session) -> Result:
    output, loader = session.output, parts.loader()
    output.reserve([RESULT, lr_search.PLOT, lr_search.TABLE])
    assembly, _ = parts.assemble(loader, Progress(), fresh=True, rates=lr_search.RATES)
    output.ranks.broadcast(assembly.state)
    assembly.fill_cache(session.emit)
    session.emit(Busy("Raising the learning rate"))
    losses = lr_search.sweep(assembly, loader, parts.hooks.config, session.emit)
    lr, rates = lr_search.suggest(losses), lr_search.RATES[: len(losses)].tolist()
    protocol = f"a tenth of the learning rate at the lowest loss, of {len(losses)} from {rates[0]:.0e} up"
    table = {str(n + 1): {"lr": rates[n], "loss": loss} for n, loss in enumerate(losses.tolist())}
    files = {lr_search.PLOT: [[lr_search.plot(losses, lr)]], lr_search.TABLE: table}
    return output.report(Scores({"lr": lr} if lr else {}, protocol), len(losses), files=files)


def replay(parts: Parts, session: Session) -> Mapping[str, str]:
    assembly, _ = parts.assemble(parts.loader(), Progress(), fresh=False)
    findings = blackbox.replay(assembly, session.input(), parts.device.ranks)
    session.emit(Listing("replay", findings))
    return findings
