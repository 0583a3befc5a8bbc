"""Faster R-CNN against torchvision's, by the final boxes of a photograph, and DETR against transformers'."""

import re
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

SIDES = {"short_side": 150, "image_size": 500}  # enough for boxes that pool from each of the finer levels
PICTURE = (97, 230)
DETR_SIZES = np.array([[150, 100], [70, 90]], np.int32)  # the second image is padded


def seeded(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Values from names and shapes alone, so that the tests need not store them."""
    arrays = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        if len(shape) > 1:
            gain = 3 if re.search("cls_score|[qk]_proj|query_pos", name) else 1
            arrays[name] = (2 * noise - 1) * np.float32(gain * (3 / np.prod(shape[1:])) ** 0.5)
        elif name.endswith("running_var"):  # small, so that a wrong epsilon shows
            arrays[name] = 0.003 + 0.002 * noise
        elif name.endswith("weight"):
            arrays[name] = (0.5 + noise) * np.float32(1 if "norm" in name else 0.06)
        else:
            arrays[name] = 0.2 * noise - 0.1
    return arrays


def picture() -> Any:
    """Blocks of colour, as noise would give every anchor much the same score."""
    blocks = np.random.default_rng(1).integers(0, 200, (9, 20, 3)).repeat(12, 0).repeat(12, 1)
    return (
        blocks[: PICTURE[0], : PICTURE[1]] + np.random.default_rng(2).integers(0, 56, (*PICTURE, 3))
    ).astype("u1")


def padded_batch() -> Any:
    images = np.random.default_rng(1).standard_normal((2, 3, 100, 150), np.float32)
    images[1, :, 90:], images[1, :, :, 70:] = 0, 0
    return images


def older_names(state: dict[str, Any]) -> dict[str, Any]:
    """As in the COCO_V1 file."""
    return {re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", name): value for name, value in state.items()}


def faster_rcnn(small: bool, epsilon: float) -> Any:
    from torchvision.models import detection, resnet18

    sides = {"min_size": SIDES["short_side"], "max_size": SIDES["image_size"], "box_score_thresh": 0.02}
    if small:
        stages = {f"layer{i + 1}": str(i) for i in range(4)}
        body = detection.backbone_utils.BackboneWithFPN(resnet18(), stages, [64, 128, 256, 512], 8)
        head, last = (
            detection.faster_rcnn.TwoMLPHead(8 * 49, 32),
            detection.faster_rcnn.FastRCNNPredictor(32, 91),
        )
        network = detection.FasterRCNN(body, box_head=head, box_predictor=last, **sides)
    else:
        network = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, **sides)
    for module in network.modules():
        if hasattr(module, "running_var"):
            module.eps = epsilon
    return network.eval()


def detr(small: bool) -> Any:
    sys.modules["kernels"] = None  # transformers would take the folder `kernels` for the hub's package
    from transformers import DetrConfig, DetrForObjectDetection

    sizes = {
        "backbone": "resnet18",
        "d_model": 32,
        "num_queries": 6,
        "encoder_layers": 1,
        "decoder_layers": 2,
    }
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    return DetrForObjectDetection(DetrConfig(num_labels=91, **sizes if small else {})).eval()


def references(small: bool = False) -> dict[str, Any]:
    return {
        "fasterrcnn": faster_rcnn(small, 1e-5),
        "fasterrcnn_coco_v1": faster_rcnn(small, 1e-30),
        "detr": detr(small),
    }


def reference_output(case: str, network: Any) -> Any:
    """Rows of a box as fractions, a score and a category id."""
    import torch

    with torch.no_grad():
        if case.startswith("fasterrcnn"):
            [found] = network([torch.from_numpy(picture()).permute(2, 0, 1) / 255])
            return np.column_stack(
                [found["boxes"].numpy() / (PICTURE[::-1] * 2), found["scores"], found["labels"]]
            )
        rows, columns = np.indices((100, 150))
        mask = (columns < DETR_SIZES[:, 0, None, None]) & (rows < DETR_SIZES[:, 1, None, None])
        found = network(torch.from_numpy(padded_batch()), torch.from_numpy(mask).long())
    chances, (centres, sides) = (
        found.logits.softmax(-1)[..., :-1].numpy(),
        np.split(found.pred_boxes.numpy(), 2, 2),
    )
    return np.dstack([centres - sides / 2, centres + sides / 2, chances.max(2), chances.argmax(2)])


def own_output(case: str, file: Path, **settings: Any) -> tuple[Any, Any]:
    """The model as a user opens it, and the same rows."""
    import stepcell

    model = stepcell.load(file, **SIDES, min_score=0.02, **settings)
    ids = np.array(model.class_ids)
    if case.startswith("fasterrcnn"):
        found = model(picture())
        return model, np.column_stack([found.boxes / (PICTURE[::-1] * 2), found.scores, ids[found.labels]])
    boxes, scores = model.forward(padded_batch(), DETR_SIZES)
    shares = np.tile(DETR_SIZES / (150, 100), 2)[:, None]
    return model, np.dstack([boxes[:, :, 0] / shares, scores.max(2), ids[scores.argmax(2)]])


def difference(ours: Any, theirs: Any) -> float:
    """Between each row and its nearest in the other, as equal scores may come in any order."""
    if ours.shape != theirs.shape or not ours.size:
        return float("inf")
    gaps = np.abs(ours.reshape(-1, 1, 6) - theirs.reshape(-1, 6)).max(2)
    return float(max(gaps.min(0).max(), gaps.min(1).max()))


def _seed(network: Any) -> dict[str, tuple[int, ...]]:
    import torch

    state = network.state_dict()
    shapes = {name: tuple(value.shape) for name, value in state.items() if not name.endswith("_tracked")}
    network.load_state_dict(state | {name: torch.from_numpy(array) for name, array in seeded(shapes).items()})
    return shapes


def record(folder: Path) -> None:
    import torch

    for case, network in references().items():
        _seed(network)
        np.save(folder / f"{case}.npy", reference_output(case, network))
        state = network.state_dict()
        torch.save(older_names(state) if case.endswith("v1") else state, folder / f"{case}.pth")


def record_for_tests(file: Path) -> None:
    """Small networks' shapes and outputs: tests/formats/detection.npz."""
    entries = {}
    for case, network in references(small=True).items():
        entries[f"{case}/shapes"] = np.bytes_(repr(_seed(network)))
        entries[f"{case}/output"] = reference_output(case, network).astype(np.float32)
    np.savez_compressed(file, **entries)


def compare(folder: Path) -> dict[str, float]:
    from stepcell.weights.formats.pytorch import write_pytorch
    from stepcell.weights.published import state_dict

    differences = {}
    for file in sorted(folder.glob("*.npy")):
        model, rows = own_output(file.stem, file.with_suffix(".pth"))
        differences[file.stem] = difference(rows, np.load(file))
        write_pytorch(file.with_suffix(".exported.pth"), state_dict(model.network, model.config)[1])
    return differences


def reload(folder: Path) -> None:
    """An exported Faster R-CNN is for BatchNorm's usual epsilon, whichever file it came from."""
    import torch

    for case in ("fasterrcnn", "fasterrcnn_coco_v1", "detr"):
        state = torch.load(folder / f"{case}.exported.pth", weights_only=True)
        if case == "detr":
            template = detr(small=False)
            network, report = type(template).from_pretrained(
                None, config=template.config, state_dict=state, output_loading_info=True, use_kernels=False
            )
            assert not any(report.values()), report
        else:
            network = faster_rcnn(False, 1e-5)
            network.load_state_dict(state)
        assert difference(reference_output(case, network.eval()), np.load(folder / f"{case}.npy")) < 1e-4, (
            case
        )
