import socket

import pytest
import torch


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def forbid_network_access(monkeypatch):
    """Fail the test if anything tries to reach another machine."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: pytest.fail(f"looked up {arguments[0]}"))


@pytest.fixture(scope="session")
def perturb_weights():
    """Move every weight off its starting value, since zeros and ones would hide a swapped or missing tensor."""

    def perturb(module):
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.add_(0.01 * torch.randn_like(parameter))
        return module

    return perturb
