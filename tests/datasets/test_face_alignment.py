"""Alignment, and the search for faces around YuNet."""

import cv2
import numpy as np
import pytest
from face_files import BlobDetector, blobs
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import estimate_transform

from stepcell.datasets.face.alignment import aligned, similarity, template
from stepcell.datasets.face.index import ImageFiles
from stepcell.datasets.face.photographs import Reframed
from stepcell.datasets.face.yunet import YuNet
from stepcell.datasets.imaging.images import Picture, write_picture

NARROW = [(30.29, 51.70), (65.53, 51.50), (48.03, 71.74), (33.55, 92.37), (62.73, 92.20)]


@pytest.fixture
def detector(monkeypatch, tmp_path):
    monkeypatch.setattr(cv2, "FaceDetectorYN", BlobDetector)
    return YuNet(tmp_path)


def test_the_templates_are_the_published_ones():
    assert template((112, 96)) == pytest.approx(np.array(NARROW))
    assert template((224, 224)) == pytest.approx(2 * np.add(NARROW, (8, 0)))


@given(st.integers(0, 10_000))
def test_the_transform_is_scikit_images(seed):
    source, target = np.random.default_rng(seed).uniform(0, 200, (2, 5, 2))
    theirs = estimate_transform("similarity", source, target)
    assert similarity(source, target) == pytest.approx(theirs.params[:2], abs=1e-6)


@given(st.floats(-180, 180), st.floats(0.4, 6))
def test_landmarks_land_on_the_template(angle, zoom):
    turn = cv2.getRotationMatrix2D((0, 0), angle, zoom)[:, :2]
    landmarks = np.subtract(NARROW, (48, 70)) @ turn.T + 400
    rows, columns = np.indices((800, 800))
    ramps = np.dstack([columns, rows, rows]).astype(np.float32)  # Each pixel holds its own place.
    crop = aligned(ramps, landmarks, (112, 96))
    found = [cv2.getRectSubPix(crop, (1, 1), point)[0, 0, :2] for point in NARROW]
    assert np.array(found) == pytest.approx(landmarks, abs=0.1)


def test_a_large_face_does_not_alias():
    stripes = np.zeros((1000, 1000, 3), np.uint8)
    stripes[:, ::2] = 254
    assert np.abs(aligned(stripes, np.array(NARROW) * 8 + 50, (112, 96)) - 127.0).max() < 2


def test_a_square_aligned_crop_loses_its_sides(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    write_picture(tmp_path / "a.png", Picture(image))
    assert np.array_equal(Reframed(ImageFiles([tmp_path / "a.png"]), (112, 96)).read(0), image[:, 8:104])


def test_faces_of_every_size_are_found_once_in_a_large_picture(detector):
    faces = [(30, 30, 40), (200, 30, 330), (620, 30, 460), (1150, 600, 1400)]
    found = detector(blobs((2100, 2600), faces))
    order = np.argsort(found.boxes[:, 0])
    assert len(found) == len(faces)
    for box, landmarks, (x, y, side) in zip(found.boxes[order], found.landmarks[order], faces, strict=True):
        assert box == pytest.approx([x, y, x + side, y + side], abs=2 + side / 50)
        assert landmarks == pytest.approx(template((side, side)) + np.array([x, y]), abs=2 + side / 30)


def test_the_subject_is_large_and_near_the_middle(detector):
    found = detector(blobs((200, 400), [(2, 50, 90), (160, 60, 80), (300, 90, 20)]))
    assert found.main((200, 400))[2] == pytest.approx([200, 111], abs=3)
