"""The settings that published face networks share."""

from stepcell.nets.architectures import Settings

PUBLISHED: Settings = {"detector": "yunet", "net.dropout": 0.0}

# A published file has no class weights for new people. Random ones would pull the embeddings anywhere, so they
# learn alone for the first part of the run, and then much faster than the network.
# BatchNorm's statistics of a few people would do more harm than any gradient.
FINE_TUNING: Settings = {
    "steps": 400,
    "batch_size": 32,
    "lr": 2e-5,
    "optimizer.weight_decay": 0.0,
    "optimizer.rates": {"classifier": 250.0},
    "optimizer.thaw": {"network": 0.3},
    "schedule.warmup": 0.0,
    "frozen_statistics": True,
    "margin.scale": 32.0,
}
