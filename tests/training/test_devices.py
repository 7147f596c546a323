import pytest
import torch

from endolens.core.errors import UsageError
from endolens.training.devices import create_fabric, is_main_process, select_precision

SLURM_TASK = {"SLURM_JOB_NAME": "train", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
FOUR_SLURM_TASKS = SLURM_TASK | {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}


@pytest.fixture
def make_fabric_in(monkeypatch):
    def make(environment, devices, nodes=1):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return create_fabric("cpu", devices, nodes)

    return make


def test_a_single_slurm_task_starts_its_own_processes(make_fabric_in):
    fabric = make_fabric_in(SLURM_TASK | {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}, 4)
    assert fabric.world_size == 4 and not fabric.strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize(
    ("environment", "devices", "nodes"),
    [
        (FOUR_SLURM_TASKS, 2, 1),
        (FOUR_SLURM_TASKS, 2, 2),
        (SLURM_TASK | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}, 4, 2),
        (SLURM_TASK | {"SLURM_NTASKS": "4"}, 4, 1),
        (TORCHRUN, 4, 1),
    ],
)
def test_a_launcher_with_another_process_count_is_refused(make_fabric_in, environment, devices, nodes):
    with pytest.raises(UsageError, match="does not match the launcher"):
        make_fabric_in(environment, devices, nodes)


@pytest.mark.parametrize(
    ("environment", "devices", "nodes", "expected"),
    [
        ({}, 1, 1, True),
        ({}, 2, 1, True),
        ({"LOCAL_RANK": "1"}, 2, 1, False),
        ({"NODE_RANK": "1"}, 2, 2, False),
        (FOUR_SLURM_TASKS, 4, 1, True),
        (FOUR_SLURM_TASKS | {"SLURM_PROCID": "2", "SLURM_LOCALID": "2"}, 4, 1, False),
        (TORCHRUN, 2, 1, True),
    ],
)
def test_the_main_process_is_known_before_launch(make_fabric_in, environment, devices, nodes, expected):
    assert is_main_process(make_fabric_in(environment, devices, nodes)) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["avx512_bf16", "sse4a"], torch.bfloat16),
        (["avx512_bf16", "amx_bf16"], torch.bfloat16),
        (["avx512_bf16"], torch.float32),
        (["sse4a"], torch.float32),
    ],
)
def test_bfloat16_needs_amx_or_an_amd_cpu(monkeypatch, flags, expected):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: dict.fromkeys(flags, True))
    assert select_precision(torch.device("cpu")) == expected
