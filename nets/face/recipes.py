"""The settings that published face networks share."""

from stepcell.nets.architectures import Settings

PUBLISHED: Settings = {"detector": "yunet", "net.dropout": 0.0}

# A published file has no class weights for new people. Random ones would pull the embeddings anywhere, so they
# learn alone for the first part of the run, and then much faster than the network.
FINE_TUNING: Settings = {
    "steps": 400,
    "batch_size": 32,
    "lr": 1e-4,
    "optimizer.weight_decay": 0.0,
    "optimizer.rates": {"classifier": 50.0},
    "optimizer.thaw": {"network": 0.3},
    "schedule.warmup": 0.0,
    "margin.scale": 32.0,
}
