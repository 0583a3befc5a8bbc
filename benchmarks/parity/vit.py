"""ViT and DINOv2 against transformers' and timm's: the published weights, and small networks of every form."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parity.backbones import difference, part, picture

PUBLISHED = (
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "google/vit-base-patch16-224",
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m",
)
GRID = (9, 13)  # patches; no network was trained at this size
SMALL_GRID = (3, 7)  # which shrinks one side of the small networks' position codes, and stretches the other


def seeded(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    spreads = {
        name: np.prod(shape[1:]) ** -0.5 if name.endswith("weight") and len(shape) > 1 else 0.5
        for name, shape in shapes.items()
    }
    return {name: rng.normal(0, spreads[name], shapes[name]).astype(np.float32) for name in sorted(shapes)}


def small_references() -> dict[str, Any]:
    sys.modules["kernels"] = None  # transformers would take the folder `kernels` for the hub's package
    import timm
    import transformers

    sizes = {
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 20,
        "patch_size": 4,
    }
    timms = {
        "embed_dim": 128,
        "depth": 2,
        "num_heads": 2,
        "img_size": 20,
        "patch_size": 4,
        "dynamic_img_size": True,
    }
    configs = {
        "dinov2": transformers.Dinov2Config(**sizes),
        "dinov2_gated": transformers.Dinov2Config(**sizes, use_swiglu_ffn=True),
        "dinov2_registers": transformers.Dinov2WithRegistersConfig(**sizes),
        "vit": transformers.ViTConfig(**sizes, intermediate_size=96),
    }
    names = ("vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2", "vit_giant_patch14_dinov2")
    return {
        f"transformers_{case}": transformers.AutoModel.from_config(own) for case, own in configs.items()
    } | {f"timm_{name}": timm.create_model(name, **timms) for name in names}


def _tokens(network: Any, grid: tuple[int, int]) -> Any:
    """The last block's normalised patch tokens, as a map."""
    import torch

    is_timms = hasattr(network, "forward_features")
    patch = network.patch_embed.patch_size[0] if is_timms else network.config.patch_size
    x = torch.from_numpy(picture((3, grid[0] * patch, grid[1] * patch)))
    is_dino = any("ls1" in name or "layer_scale" in name for name in network.state_dict())
    if not is_dino:  # The same picture, from ImageNet's normalisation to ViT's own.
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = (x * std + mean) * 2 - 1
    with torch.no_grad():
        more = {} if is_dino else {"interpolate_pos_encoding": True}
        tokens = (
            network.eval().forward_features(x) if is_timms else network.eval()(x, **more).last_hidden_state
        )
    return tokens[0, -grid[0] * grid[1] :].T.reshape(1, -1, *grid).numpy()


def _small_cases(folder: Path) -> dict[str, tuple[dict[str, Any], Any]]:
    """Each one's tensors, under the names of its `state_dict()` and of its saved file, and its output."""
    import torch
    from safetensors.numpy import load_file

    cases = {}
    for case, network in small_references().items():
        arrays = seeded({name: tuple(tensor.shape) for name, tensor in network.state_dict().items()})
        network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        cases[case] = arrays, _tokens(network, SMALL_GRID)
        if hasattr(network, "save_pretrained"):
            network.save_pretrained(folder / case)
            cases[f"{case}_saved"] = load_file(folder / case / "model.safetensors"), cases[case][1]
    return cases


def record(folder: Path) -> None:
    from safetensors.numpy import save_file

    for case, (arrays, output) in _small_cases(folder).items():
        save_file(arrays, folder / f"{case}.safetensors")
        np.save(folder / f"{case}.npy", output)
    import timm
    import transformers

    for name in PUBLISHED:
        if name.startswith("timm/"):
            network = timm.create_model(f"hf_hub:{name}", pretrained=True, dynamic_img_size=True)
        else:
            network = transformers.AutoModel.from_pretrained(name, use_kernels=False)
        np.save(folder / f"{name.replace('/', '+')}.npy", _tokens(network, GRID))


def record_for_tests(file: Path) -> None:
    """The small networks' shapes, and a part of each output: tests/formats/transformers.npz."""
    import tempfile

    entries = {}
    with tempfile.TemporaryDirectory() as folder:
        for case, (arrays, output) in _small_cases(Path(folder)).items():
            if not case.endswith("_saved"):
                entries[f"{case}/shapes"] = np.bytes_(repr({name: x.shape for name, x in arrays.items()}))
                entries[f"{case}/output"] = part(output)
    np.savez_compressed(file, **entries)


def tokens_of(source: str, grid: tuple[int, int], fast: bool = True) -> Any:
    """What stepcell computes from `--backbone.pretrained SOURCE` alone."""
    from mindspore import Tensor

    import stepcell
    from stepcell.kernels.fastpath import accelerate
    from stepcell.runtime.state import load_state
    from stepcell.trainers.vision.backbones import pretrained_weights

    config = stepcell.resolve(stepcell.PoseConfig, {"data": ".", "backbone.pretrained": source}).backbone
    backbone = stepcell.build_backbone(config, pyramid=False)
    load_state(backbone, pretrained_weights(config, backbone))
    if fast:
        accelerate(backbone, 1)
    return backbone(Tensor(picture((3, grid[0] * backbone.patch, grid[1] * backbone.patch))))[-1].asnumpy()


def compare(folder: Path) -> dict[str, float]:
    differences = {}
    for file in sorted(folder.glob("*.npy")):
        name, recorded = file.stem.replace("+", "/"), np.load(file)
        source = name if name in PUBLISHED else str(file.with_suffix(".safetensors"))
        found = (tokens_of(source, recorded.shape[2:], fast) for fast in (False, True))
        differences[name] = max(difference(output, recorded) for output in found)
    return differences


def reload(folder: Path) -> None:
    """A backbone is not exported on its own."""
