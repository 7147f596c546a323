import numpy as np
import pytest


@pytest.fixture
def frames(scene):
    return [np.ascontiguousarray(scene.polyp[150:246, 300 + 4 * i : 428 + 4 * i]) for i in range(12)]
