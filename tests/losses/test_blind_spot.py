"""The teacher is blind where it must be, and the score without clean pictures equals the true error."""

import numpy as np
import pytest
from mindspore import Tensor
from scipy import ndimage

from stepcell.losses.blind_spot import BlindSpotNetwork
from stepcell.metrics.denoising import DenoisingMetric, NoiseLeft

ROWS, COLUMNS = np.abs(np.mgrid[-6:7, -6:7])


@pytest.mark.parametrize(
    "spot",
    [ROWS + COLUMNS == 0, (ROWS <= 1) & (COLUMNS <= 3), ROWS == 0, (COLUMNS == 0) | (ROWS + COLUMNS <= 2)],
)
def test_a_guess_does_not_depend_on_its_blind_spot(spot):
    network, rng = BlindSpotNetwork(spot[None]), np.random.default_rng(0)
    picture = rng.standard_normal((1, 1, 61, 61), np.float32)
    hidden = np.pad(spot, 24, "edge")  # A hidden row is hidden from end to end.

    def guess(change):
        return [x.asnumpy()[0, 0, 24, 24] for x in network(Tensor(picture + np.float32(50) * change))]

    assert guess(hidden) == pytest.approx(guess(0), abs=1e-4)
    assert guess(~hidden & (rng.random((61, 61)) < 0.5)) != pytest.approx(guess(0), abs=1e-2)


@pytest.mark.parametrize("blur", [0, 0.6, 1.5, 4])
def test_noise_left_is_the_error_against_the_unseen_clean_picture(blur):
    rng = np.random.default_rng(0)
    clean = ndimage.gaussian_filter(rng.standard_normal((1, 400, 400)), (0, 2, 2))
    noisy, probe = clean + rng.normal(0, 0.1, clean.shape), rng.normal(0, 0.02, clean.shape)

    def denoise(x):
        return ndimage.gaussian_filter(x, (0, blur, blur))

    metric = NoiseLeft(0.2, DenoisingMetric([], ""), "")
    records = [
        metric.record(0, (noisy + x, x, np.array([0.01])), denoise(noisy + x)) for x in (probe, -probe)
    ]
    true = np.mean((denoise(noisy) - clean) ** 2) / 0.01
    assert metric.summarise(records).metrics["noise_left"] == pytest.approx(true, abs=0.02)
