"""Writes the files beside it. Run it with an interpreter that has PyTorch; the tests need none."""

import argparse
import collections
import pathlib

import numpy as np
import torch

HERE = pathlib.Path(__file__).parent

grid = torch.arange(24.0).reshape(4, 6) / 4
state = collections.OrderedDict(
    whole=grid,
    transposed=grid.t(),
    part=grid[1:, 1::2],
    expanded=grid[0].expand(2, 6),
    half=grid.half(),
    brain=grid.bfloat16()[2:],
    double=grid.double(),
    parameter=torch.nn.Parameter(grid + 1),
    count=torch.tensor(7),
    mask=grid > 2,
    empty=torch.zeros(0, 3),
)
net = torch.nn.Sequential(torch.nn.Linear(2, 1))
net.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0]]), "0.bias": torch.tensor([3.0])})
optimizer = torch.optim.Adam(net.parameters(), lr=0)
net(torch.ones(2)).backward()
optimizer.step()
training = {
    "epoch": np.int64(3),
    "best": torch.tensor(0.5),
    "history": np.arange(3.0),
    "args": argparse.Namespace(
        out=pathlib.PurePosixPath("runs"), device=torch.device("cpu"), kind=torch.float16
    ),
    "optimizer": optimizer.state_dict(),
    "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]).state_dict(),
    "params": {"module.0.weight": torch.zeros(1, 2), "module.0.bias": torch.zeros(1)},
    "params_ema": {f"module._orig_mod.{name}": tensor for name, tensor in net.state_dict().items()},
}
for name, value in {"tensors": state, "training": training}.items():
    torch.save(value, HERE / f"{name}.zip.bin")
    torch.save(value, HERE / f"{name}.legacy.bin", _use_new_zipfile_serialization=False)
torch.save(net, HERE / "model.zip.bin")
torch.save({"weight": grid.to_sparse()}, HERE / "sparse.zip.bin")

counts = torch.tensor([[0, 1, 2], [255, 256, 65535]])
unsigned = {
    "weight": grid,
    "short": counts.to(torch.uint16),
    "part": counts.to(torch.uint16).t()[1:],
    "int": (counts << 16).to(torch.uint32),
    "long": (counts << 40).to(torch.uint64),
}
torch.save(unsigned, HERE / "unsigned.zip.bin")
torch.save(unsigned, HERE / "unsigned.legacy.bin", _use_new_zipfile_serialization=False)
torch.save({"weight": grid.to(torch.float8_e4m3fn)}, HERE / "float8.zip.bin")
torch.serialization.set_crc32_options(False)
torch.save({"weight": grid, "bias": grid[0] + 1}, HERE / "no_crc.zip.bin")
