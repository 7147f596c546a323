import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def tissue():
    """Reddish and textured, 128 by 160, with no margin."""
    knots = np.random.default_rng(0).uniform((120, 40, 30), (220, 120, 100), (32, 40, 3))
    return cv2.resize(knots, (160, 128), interpolation=cv2.INTER_CUBIC).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def recording(tissue):
    """A round field of view with a black lumen, in a dark grey margin with text, and the margin's mask."""
    inside = cv2.circle(np.zeros((256, 400), np.uint8), (260, 128), 120, 1, -1)
    frame = np.where(inside[..., None], cv2.resize(tissue, (400, 256)), np.uint8(16))
    cv2.circle(frame, (260, 128), 25, (4, 4, 4), -1)
    for line in range(5):
        cv2.putText(frame, "ID 0042", (10, 40 + 30 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255))
    return frame, inside == 0
