"""ONNX files of other libraries' networks: outputs against onnxruntime, and gradients against PyTorch.

PyTorch's older exporter writes a free batch size, and its newer one a fixed batch of 1. Both run on 2 samples.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

GRADIENT_TOLERANCE = 1e-3
PAIRS = (
    2  # Rounding can flip a ReLU. That goes with the pictures, and a fault stays: a miss gets another pair.
)
_CONVOLUTIONAL = [
    "resnet18",
    "resnet50",
    "resnext26ts",
    "regnety_002",
    "repvgg_a0",
    "ghostnet_100",
    "eca_resnet33ts",
]
_CONVOLUTIONAL += ["efficientnet_b0", "tf_efficientnet_lite0", "mobilenetv3_small_100", "mobilevit_xxs"]
_CONVOLUTIONAL += ["convnext_atto", "convnextv2_atto", "poolformer_s12"]
_TIMM: dict[str, dict[str, Any]] = {
    **{name: {} for name in _CONVOLUTIONAL},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 4},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 4, "depths": (2, 2), "num_heads": (3, 6)},
}


def references() -> dict[str, Callable[[], Any]]:
    sys.modules["kernels"] = None  # transformers would take the folder `kernels` for the hub's package
    import timm
    import transformers as hub
    from spandrel.architectures import SPAN, Compact, DRUNet, NAFNet, SwinIR
    from torchvision import models

    layers = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
    stages = {"hidden_sizes": [16, 32, 64, 128], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    detr = {"d_model": 64, "encoder_hidden_dim": 64, "decoder_layers": 2, "num_queries": 12, "num_labels": 5}
    detr |= {"decoder_in_channels": [64] * 3, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
    detr["freeze_backbone_batch_norms"] = False  # so that they get statistics
    return {
        **{name: lambda name=name: timm.create_model(name, num_classes=10, **_TIMM[name]) for name in _TIMM},
        "densenet": lambda: models.DenseNet(block_config=(2, 2, 2, 2)),
        "shufflenet": models.shufflenet_v2_x0_5,
        "squeezenet": models.squeezenet1_1,
        "torchvision_vit": lambda: models.VisionTransformer(64, 16, 2, 2, 64, 128),
        "deeplabv3": lambda: models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
        "vitpose": lambda: hub.VitPoseForPoseEstimation(
            hub.VitPoseConfig(
                backbone_config=hub.VitPoseBackboneConfig(image_size=[64, 64], out_indices=[2], **layers),
                num_labels=17,
                use_simple_decoder=False,
            )
        ),
        "rt_detr": lambda: hub.RTDetrForObjectDetection(
            hub.RTDetrConfig(
                backbone_config=hub.RTDetrResNetConfig(embedding_size=16, **stages),
                encoder_in_channels=[32, 64, 128],
                **detr,
            )
        ),
        "d_fine": lambda: hub.DFineForObjectDetection(hub.DFineConfig(**detr)),
        "segformer": lambda: hub.SegformerForSemanticSegmentation(hub.SegformerConfig(depths=[1] * 4)),
        "dinov2": lambda: hub.Dinov2ForImageClassification(
            hub.Dinov2Config(patch_size=8, image_size=48, **layers)
        ),
        "span": lambda: _merged(SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, upscale=2)),
        "drunet": lambda: DRUNet.DRUNet(in_nc=3, out_nc=3, nc=[8, 16, 32, 64], nb=2),
        "nafnet": lambda: NAFNet.NAFNet(img_channel=3, width=8, enc_blk_nums=[1, 1], dec_blk_nums=[1, 1]),
        "srvgg": lambda: Compact.Compact(num_feat=16, num_conv=4, upscale=2),
        "swinir": lambda: SwinIR.SwinIR(
            embed_dim=24, depths=[2], num_heads=[2], window_size=8, upscale=2, upsampler="pixelshuffledirect"
        ),
    }


def _merged(span: Any) -> Any:
    """SPAN merges each group of convolutions at every call, which crashes the newer exporter. So do it once."""
    for path, part in list(span.named_modules()):
        if hasattr(part, "update_params"):
            part.update_params()
            span.set_submodule(path, part.eval_conv.requires_grad_())
    return span


def _pictures(count: int) -> Any:
    """With structure at every scale. Deep layers would see white noise as the same grey everywhere."""
    import torch

    draw = torch.Generator().manual_seed(0)
    scales = (torch.rand(count, 3, 2**n, 2**n, generator=draw) for n in range(1, 7))
    return sum(torch.nn.functional.interpolate(x, 64, mode="bilinear") - 0.5 for x in scales) + 0.5


def _seeded(make: Callable[[], Any]) -> Any:
    """Gives a tuple. No tensor is all 0 or all 1, and BatchNorm's statistics suit the pictures, as trained ones do."""
    import torch

    class Outputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = make()

        def forward(self, x: Any) -> tuple[Any, ...]:
            y = self.net(x)
            return (
                tuple(y[key] for key in ("out", "heatmaps", "logits", "pred_boxes") if key in y)
                if isinstance(y, dict)
                else (y,)
            )

    torch.manual_seed(0)
    network = Outputs().eval()
    with torch.no_grad():
        for tensor in network.parameters():
            tensor += torch.randn_like(tensor) * (
                0.1 if tensor.squeeze().ndim < 2 else 0.2 * tensor[0].numel() ** -0.5
            )
        for norm in (norms := [part for part in network.modules() if isinstance(part, torch.nn.BatchNorm2d)]):
            norm.train().momentum = 1.0
        network(_pictures(64))
        for norm in norms:  # A channel that is nearly constant would magnify the rounding.
            norm.running_var += 0.1 * (norm.running_var.mean() + norm.running_mean**2)
    return network.eval()


def _probe(shape: tuple[int, ...]) -> Any:
    """The gradient of each output."""
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def record(folder: Path) -> None:
    import torch

    pictures = _pictures(2 * PAIRS)
    for name, make in references().items():
        network = _seeded(make)
        free: dict[str, Any] = {
            "input_names": ["x"],
            "dynamic_axes": {"x": {0: "batch"}},
            "opset_version": 17,
        }
        free["do_constant_folding"] = (
            False  # BatchNorm then stays, and the convolutions keep their own weights.
        )
        if name == "swinir":  # Its code turns the batch size into a number, so the file would mix samples.
            del free["dynamic_axes"]
        for exporter, options in ("script", {"dynamo": False, **free}), ("dynamo", {"verbose": False}):
            try:
                torch.onnx.export(
                    deepcopy(network), (pictures[:1],), folder / f"{name}.{exporter}.onnx", **options
                )
            except Exception as error:  # The exporters raise many kinds.
                print(f"{name}: PyTorch's {exporter} exporter fails: {str(error)[:100]}", file=sys.stderr)
        for pair in range(PAIRS):
            _record_gradients(network, pictures[2 * pair : 2 * pair + 2], folder / f"{name}.{pair}.npz")


def _record_gradients(network: Any, pictures: Any, file: Path) -> None:
    """In float64, so that the reference has no rounding of its own."""
    import torch

    x = pictures.double().requires_grad_()
    network.double().zero_grad()
    with mock.patch.object(torch.Tensor, "detach", lambda self: self):  # ONNX has no such thing.
        sum((y * torch.from_numpy(_probe(y.shape))).sum() for y in network(x)).backward()
    grads = {path: p.grad.float().numpy() for path, p in network.named_parameters() if p.grad is not None}
    values = {f"value.{path}": p.detach().float().numpy() for path, p in network.named_parameters()}
    np.savez(file, x=pictures.numpy(), x_grad=x.grad.float().numpy(), **grads, **values)


def _gap(ours: Any, theirs: Any, least: float) -> float:
    return float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), least))


def _distance(ours: Any, theirs: Any, least: float) -> float:
    """Over the whole tensor: where rounding flips one ReLU, a few elements of a gradient jump."""
    return float(np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), least))


def compare_file(file: Path, pair: int) -> tuple[float, float, int]:
    """Compiled and on the fast path: the gaps of the outputs and the gradients, and how many of those were compared."""
    import mindspore as ms
    import onnxruntime

    import stepcell
    from stepcell.kernels.fastpath import accelerate
    from stepcell.runtime.export.outputs import flatten
    from stepcell.runtime.state import state_of

    recorded = np.load(file.with_name(f"{file.name.partition('.')[0]}.{pair}.npz"))
    onnxruntime.set_default_logger_severity(3)
    session, x = onnxruntime.InferenceSession(file), recorded["x"]
    runs = [session.run(None, {session.get_inputs()[0].name: sample[None]}) for sample in x]
    expected = [np.concatenate(parts) for parts in zip(*runs, strict=True)]
    accelerate(network := stepcell.import_onnx(file), 2)
    probes = tuple(ms.Tensor(_probe(y.shape)) for y in expected)

    def loss(x: Any) -> Any:
        outputs = network(x) if len(probes) > 1 else (network(x),)
        return sum([(outputs[index] * probes[index]).sum() for index in range(len(probes))]), outputs

    weights = {path: p for path, p in state_of(network).items() if p.requires_grad}
    step = ms.jit(ms.value_and_grad(loss, 0, list(weights.values()), has_aux=True))
    (_, outputs), (x_grad, grads) = [step(ms.Tensor(x)) for _ in range(2)][
        1
    ]  # Some faults show in the second call.
    found = [*flatten(outputs), *flatten(network(ms.Tensor(x)))]
    gaps = [_gap(y.asnumpy(), theirs, 1) for y, theirs in zip(found, expected * 2, strict=True)]

    # Exporters rename and transpose weights, so they are found by their values. Folding BatchNorm changes those.
    def key(array: Any) -> bytes:
        return np.sort(array, None).tobytes()

    names = {
        key(recorded[name]): name.removeprefix("value.") for name in recorded if name.startswith("value.")
    }
    pairs = [(x_grad.asnumpy(), recorded["x_grad"])]
    for parameter, grad in zip(weights.values(), grads, strict=True):
        if (name := names.get(key(value := parameter.asnumpy()))) and name in recorded:
            ours, theirs = (np.argsort(a, None, "stable") for a in (value, recorded[f"value.{name}"]))
            distinct = (
                np.r_[True, np.diff(value.ravel()[ours]) > 0] & np.r_[np.diff(value.ravel()[ours]) > 0, True]
            )
            pairs.append((grad.asnumpy().ravel()[ours][distinct], recorded[name].ravel()[theirs][distinct]))
    least = 1e-3 * max(
        np.linalg.norm(theirs) for _, theirs in pairs[1:] or pairs
    )  # Some are 0 but for rounding.
    slopes = [_distance(*pairs[0], 0), *(_distance(*pair, least) for pair in pairs[1:])]
    return float(np.max(gaps)), float(np.max(slopes)), len(pairs)


def compare(folder: Path) -> dict[str, float]:
    """As shares of an output's largest value, or of a gradient's norm. The latter are scaled to one tolerance."""
    from benchmarks.parity.__main__ import TOLERANCE

    differences = {}
    for file in sorted(folder.glob("*.onnx")):
        for pair in range(PAIRS):
            outputs, gradients, count = compare_file(file, pair)
            differences[file.stem] = max(outputs, differences.get(file.stem, 0))
            if gradients <= GRADIENT_TOLERANCE:
                break
        differences[f"{file.stem}, pair {pair + 1}: a tenth of it in {count} gradients"] = (
            gradients * TOLERANCE / GRADIENT_TOLERANCE
        )
    return differences


def reload(folder: Path) -> None:
    """An imported network's export is proved in onnxruntime when it is written."""
