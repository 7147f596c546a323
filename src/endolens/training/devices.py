"""The devices and processes that train, and their precision."""

import math
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import distributed

from endolens.core.errors import UsageError, make_unknown_name_error

DEVICES = ("auto", "cpu", "cuda")


class LoopbackDDP(DDPStrategy):
    """DDP on one machine. By default, torch listens on every network interface, with no authentication."""

    def setup_environment(self) -> None:
        for backend in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        cluster = self.cluster_environment
        assert cluster is not None
        rank, address = cluster.local_rank(), ("127.0.0.1", cluster.main_port)
        listener = socket.create_server(address).detach() if rank == 0 else None
        store = distributed.TCPStore(*address, self.num_processes, is_master=rank == 0, master_listen_fd=listener)
        device = self.root_device if self.root_device.type == "cuda" else None
        distributed.init_process_group(
            "nccl" if device else "gloo", store=store, rank=rank, world_size=self.num_processes, device_id=device
        )
        super().setup_environment()


def create_fabric(device: str, devices: int, nodes: int) -> Fabric:
    """Return a Fabric for `devices` on each of `nodes`. Its `launch` reruns this program for each further device."""
    if device not in DEVICES:
        raise make_unknown_name_error("device", device, DEVICES)
    gpu_count = 0 if device == "cpu" else torch.cuda.device_count()
    if (gpu_count or device == "cuda") and devices > gpu_count:
        raise UsageError(f"{devices} CUDA device(s) were requested, but torch sees {gpu_count}. Try --device cpu.")
    if gpu_count:
        torch.set_float32_matmul_precision("high")
    accelerator = "cuda" if gpu_count else "cpu"
    if devices == nodes == 1:
        return Fabric(accelerator=accelerator, devices=1, plugins=LightningEnvironment())
    try:
        return _create_ddp_fabric(accelerator, devices, nodes)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"--devices {devices} --nodes {nodes} does not match the launcher: {error}") from error


def is_main_process(fabric: Fabric) -> bool:
    """Whether this process has global rank 0. Unlike `fabric.is_global_zero`, it is valid before `launch`."""
    cluster = getattr(fabric.strategy, "cluster_environment", None)
    return cluster is None or cluster.node_rank() == cluster.local_rank() == 0


def _create_ddp_fabric(accelerator: str, devices: int, nodes: int) -> Fabric:
    """torchrun, MPI or a SLURM job of several tasks must start one process per device. Otherwise `launch` does."""
    is_torchrun = TorchElasticEnvironment.detect()
    slurm_task_count = int(os.environ["SLURM_NTASKS"]) if SLURMEnvironment.detect() and not is_torchrun else 0
    strategy = DDPStrategy() if nodes > 1 or is_torchrun or slurm_task_count > 1 else LoopbackDDP()
    plugins = LightningEnvironment() if slurm_task_count == 1 else None
    fabric = Fabric(accelerator=accelerator, strategy=strategy, devices=devices, num_nodes=nodes, plugins=plugins)
    cluster = strategy.cluster_environment
    assert cluster is not None
    if not isinstance(cluster, LightningEnvironment) and cluster.world_size() != devices * nodes:
        raise ValueError(f"it started {cluster.world_size()} processes, not one for each of {devices * nodes} devices.")
    cluster.validate_settings(devices, nodes)
    return fabric


def select_precision(device: torch.device, setting: str = "auto") -> torch.dtype:
    """Return a 16-bit dtype if `device` is faster in one, unless `setting` is "float32"."""
    if setting == "float32":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_properties(device).major >= 8 else torch.float16
    # AVX-512 BF16 beats float32 on AMD, which SSE4a identifies. On Intel it is slower, so there AMX is required.
    cpu = torch.cpu.get_capabilities()
    return torch.bfloat16 if cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and cpu.get("sse4a")) else torch.float32


def create_autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager:
    """Return the mixed-precision context for `precision`."""
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)


def get_max_cache_bytes(cache: str, device: torch.device, process_count: int) -> float:
    """Return the device memory that a cache may take, in each of this machine's `process_count` processes."""
    if cache != "auto":
        return math.inf if cache == "device" else 0
    if device.type == "cuda":
        return 0.4 * torch.cuda.mem_get_info(device)[0]
    return 2**30 / process_count  # beyond this, the OS page cache manages the memory better
