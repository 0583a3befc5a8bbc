"""Denoising and editing networks against spandrel's, and BasicVSR and BasicVSR++ against BasicSR's."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

IMAGE, CLIP = (3, 7, 10), (3, 3, 34, 40)
FIXED = (".mean", ".std", "_tracked", ".attn_mask", "_index")  # statistics, counters and tables


def seeded(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Values from names and shapes alone, so that the tests need not store them. None is 0 or 1."""
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        if len(shape) > 1 and name.endswith(("weight", "table")):
            arrays[name] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        elif name.endswith("running_var"):  # small, so that a wrong epsilon shows
            arrays[name] = rng.uniform(0.03, 0.05, shape)
        else:
            arrays[name] = rng.uniform(0.05, 0.3, shape)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def picture(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(1).random((1, *shape), np.float32)


def references(small: bool = False) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Each case's network and the shape of its input."""
    from spandrel.architectures.Compact import Compact
    from spandrel.architectures.DnCNN import DnCNN
    from spandrel.architectures.ESRGAN import ESRGAN
    from spandrel.architectures.NAFNet import NAFNet

    rrdb, basicvsr = _basicsr("rrdbnet_arch").RRDBNet, _basicsr("basicvsr_arch").BasicVSR
    width, depth = (8, 2) if small else (64, 23)
    gopro = {"enc_blk_nums": [1, 1, 1, 28], "middle_blk_num": 1, "dec_blk_nums": [1, 1, 1, 1]}
    sidd = {"enc_blk_nums": [2, 2, 4, 8], "middle_blk_num": 12, "dec_blk_nums": [2, 2, 2, 2]}
    uneven = {"enc_blk_nums": [2, 1], "middle_blk_num": 2, "dec_blk_nums": [1, 3]}
    nafnets = {"uneven": uneven} if small else {"gopro": gopro, "sidd": sidd}
    return {
        "dncnn_batch_norm": (DnCNN(nc=width, nb=5 if small else 17), (1, 7, 10)),
        "dncnn_colour": (DnCNN(in_nc=3, out_nc=3, nc=width, nb=4 if small else 20, act_mode="R"), IMAGE),
        "esrgan_old_x4": (ESRGAN(num_filters=width, num_blocks=depth), IMAGE),
        "esrgan_old_x8": (ESRGAN(num_filters=width, num_blocks=1, scale=8), IMAGE),
        "esrgan_old_x1": (ESRGAN(num_filters=width, num_blocks=1, scale=1), IMAGE),
        "esrgan_old_unshuffled_x2": (
            ESRGAN(in_nc=12, num_filters=width, num_blocks=1, shuffle_factor=2),
            IMAGE,
        ),
        "esrgan_old_unshuffled_x1": (
            ESRGAN(in_nc=48, num_filters=width, num_blocks=1, shuffle_factor=4),
            IMAGE,
        ),
        "realesrgan_x4": (rrdb(3, 3, 4, width, 2, 6), IMAGE),
        "realesrgan_x2": (rrdb(3, 3, 2, width, 1, 32), (3, 6, 10)),
        "srvgg_x4": (Compact(num_feat=width, num_conv=2 if small else 32), IMAGE),
        "srvgg_x1": (Compact(num_feat=width, num_conv=3, upscale=1), IMAGE),
        **{f"nafnet_{name}": (NAFNet(width=8, **blocks), (3, 9, 19)) for name, blocks in nafnets.items()},
        "basicvsr": (basicvsr(8 if small else 64, 2 if small else 30), CLIP),
        **_swinirs(small),
        # With 7 blocks of seeded weights it is chaotic: the reference's own float32 and float64 differ by 5%.
        "basicvsrpp": (_basicvsrpp(8 if small else 64, 1), (4, 3, 64, 66)),
    }


def _swinirs(small: bool) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Every published form, on a size that is no multiple of its window."""
    from spandrel.architectures.SwinIR import SwinIR

    forms = {  # width, groups, heads and the rest
        "classical_x4": (180, 6, 6, {"upscale": 4, "upsampler": "pixelshuffle"}),
        "classical_x3": (180, 6, 6, {"upscale": 3, "upsampler": "pixelshuffle"}),
        "classical_x8": (180, 6, 6, {"upscale": 8, "upsampler": "pixelshuffle"}),
        "lightweight_x8": (60, 4, 6, {"upscale": 8, "upsampler": "pixelshuffledirect"}),
        "realworld_x8": (180, 6, 6, {"upscale": 8, "upsampler": "nearest+conv"}),
        "lightweight_x2": (60, 4, 6, {"upscale": 2, "upsampler": "pixelshuffledirect"}),
        "realworld_x2": (180, 6, 6, {"upscale": 2, "upsampler": "nearest+conv"}),
        "realworld_large_x4": (
            240,
            9,
            8,
            {"upscale": 4, "upsampler": "nearest+conv", "resi_connection": "3conv"},
        ),
        "denoising_colour": (180, 6, 6, {"img_size": 128}),
        "jpeg_grey": (180, 6, 6, {"img_size": 126, "window_size": 7, "img_range": 255.0, "in_chans": 1}),
    }
    cases = {}
    for name, (width, groups, heads, rest) in forms.items():
        width, groups, heads, blocks = (12, 1 + (groups > 6), 2, 3) if small else (width, groups, heads, 6)
        sizes = {
            "embed_dim": width,
            "depths": [blocks] * groups,
            "num_heads": [heads] * groups,
            "mlp_ratio": 2,
        }
        network = SwinIR(**{"img_size": 64, "window_size": 8, "upscale": 1} | sizes | rest)
        cases[f"swinir_{name}"] = network, (rest.get("in_chans", 3), 11, 19)
    return cases


def _basicvsrpp(width: int, depth: int) -> Any:
    """It builds its alignment only where it sees a GPU, though torchvision's operator needs none."""
    network = _basicsr("basicvsrpp_arch").BasicVSRPlusPlus
    with mock.patch("torch.cuda.is_available", return_value=True):
        return network(width, depth)


def _basicsr(module: str) -> Any:
    """Its packages import all of its training code, which needs more than its networks do."""
    spec = importlib.util.find_spec("basicsr") if "basicsr" not in sys.modules else None
    for name in ("", ".archs", ".utils") if spec else ():
        package = sys.modules[f"basicsr{name}"] = types.ModuleType(f"basicsr{name}")
        package.__path__, package.get_root_logger = [str(Path(spec.origin).parent / name[1:])], None
    return importlib.import_module(f"basicsr.archs.{module}")


def _run(network: Any, shape: tuple[int, ...]) -> Any:
    """The output with seeded weights."""
    import torch

    state = network.state_dict()
    shapes = {name: tuple(state[name].shape) for name in state if not name.endswith(FIXED)}
    network.load_state_dict(state | {name: torch.from_numpy(array) for name, array in seeded(shapes).items()})
    with torch.no_grad():
        return shapes, network.eval()(torch.from_numpy(picture(shape))).numpy()


def record(folder: Path) -> None:
    import torch

    for case, (network, shape) in references().items():
        np.savez(folder / f"{case}.npz", input=picture(shape), output=_run(network, shape)[1])
        torch.save(network.state_dict(), folder / f"{case}.pth")


def record_for_tests(file: Path) -> None:
    """Small networks' shapes, and a part of each output: tests/formats/restoration.npz."""
    entries = {}
    for case, (network, shape) in references(small=True).items():
        shapes, output = _run(network, shape)
        entries[f"{case}/shapes"] = np.bytes_(
            repr({"input": shape, "weights": shapes, "output": output.shape})
        )
        entries[f"{case}/output"] = output.flat[np.linspace(0, output.size - 1, 199).astype(int)]
    np.savez_compressed(file, **entries)


def compare(folder: Path) -> dict[str, float]:
    """Differences are shares of the output's largest value, where that is above 1."""
    import stepcell
    from stepcell.weights.formats.pytorch import write_pytorch
    from stepcell.weights.published import state_dict

    differences = {}
    for file in sorted(folder.glob("*.npz")):
        recorded, model = np.load(file), stepcell.load(file.with_suffix(".pth"), mode="pynative")
        difference = np.abs(model.forward(recorded["input"])[0] - recorded["output"]).max()
        differences[file.stem] = float(difference / max(np.abs(recorded["output"]).max(), 1))
        write_pytorch(file.with_suffix(".exported.pth"), state_dict(model.network, model.config)[1])
    return differences


def reload(folder: Path) -> None:
    import spandrel
    import torch

    for case, (network, _) in references().items():
        state, recorded = (
            torch.load(folder / f"{case}.exported.pth", weights_only=True),
            np.load(folder / f"{case}.npz"),
        )
        if case.startswith(
            "esrgan_old"
        ):  # exported under BasicSR's names, which spandrel's loader translates
            network = spandrel.ModelLoader().load_from_state_dict(state).model
        else:
            for name, tensor in network.state_dict().items():
                assert not name.endswith(FIXED) or torch.equal(state[name], tensor), name
            network.load_state_dict(state)
        with torch.no_grad():
            np.testing.assert_allclose(
                network.eval()(torch.from_numpy(recorded["input"])), recorded["output"], 1e-5, 1e-5
            )
