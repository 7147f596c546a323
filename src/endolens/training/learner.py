"""The weights, the optimisers and the EMA: everything that a training step changes."""

import re
from typing import Any, cast

import torch
from lightning.fabric import Fabric
from timm.optim import Muon
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from endolens.models.network import Network
from endolens.training.config.recipe import OptimiserSettings, Recipe
from endolens.training.cuda_graphs import GraphedPass, TrainingPass
from endolens.training.devices import create_autocast, select_precision
from endolens.training.losses.objective import Objective, Teacher, TeacherTargets, TrainingBatch
from endolens.training.losses.terms import compute_task_weights
from endolens.training.schedule import compute_lr_multiplier

MUON_MIN_CHANNELS = 16
"""Muon updates the layers that mix channels. Stems, heads, depthwise kernels and vectors stay with AdamW."""


def find_encoder_depths(encoder: nn.Module) -> dict[Tensor, int]:
    """Return each parameter's depth: 0 for the stem, then the number of its block or stage, counted from 1.

    timm's `param_groups_layer_decay` finds no layers in a `features_only` encoder, so the depths come from names.
    """
    names = {parameter: f".{name}" for name, parameter in encoder.named_parameters()}
    matches = {parameter: re.search(r"\.(?:blocks|stages)[._]([0-9]+)\.", name) for parameter, name in names.items()}
    depths = {parameter: int(match[1]) + 1 for parameter, match in matches.items() if match}
    max_depth = max(depths.values(), default=0)
    return {each: depths.get(each, max_depth if name.split(".")[-2] == "norm" else 0) for each, name in names.items()}


def freeze_encoder(encoder: nn.Module, settings: OptimiserSettings) -> None:
    """Freeze the layers that `settings` excludes from training, with their BatchNorm statistics."""
    if not settings.encoder_rate:
        encoder.requires_grad_(False).eval()
        return
    depths = find_encoder_depths(encoder)
    if frozen_count := int(settings.frozen_encoder_fraction * max(depths.values(), default=0)):
        for parameter, depth in depths.items():
            if depth <= frozen_count:
                parameter.requires_grad_(False)
        for module in encoder.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
                module.eval()


def create_parameter_groups(objective: Objective, settings: OptimiserSettings) -> list[dict[str, Any]]:
    """Return optimiser groups, each with a `peak_lr`. Layer decay slows the encoder's earliest layers most."""
    depths = find_encoder_depths(objective.network.encoder)
    max_depth = max(depths.values(), default=0)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in objective.parameters():
        lr = settings.learning_rate
        if parameter in depths:
            lr *= settings.encoder_rate * settings.layer_decay ** (max_depth - depths[parameter])
        decay = settings.weight_decay if parameter.ndim > 1 or settings.decay_vectors else 0.0
        groups.setdefault((lr, decay), []).append(parameter)
    return [{"params": members, "peak_lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]


def create_optimisers(objective: Objective, settings: OptimiserSettings) -> dict[str, Optimizer]:
    """Return the optimisers by their keys in a checkpoint. Muon's updates are scaled to match AdamW's."""
    groups = create_parameter_groups(objective, settings)
    if settings.method == "adamw":
        return {"adamw": AdamW(groups, fused=True)}
    matrices = {each for each in objective.parameters() if each.ndim > 1 and min(each.shape[:2]) >= MUON_MIN_CHANNELS}
    adamw_groups = [group | {"params": [each for each in group["params"] if each not in matrices]} for group in groups]
    muon_groups = [
        group | {"params": [each for each in group["params"] if each in matrices], "use_muon": True} for group in groups
    ]
    muon = Muon(muon_groups, nesterov=True, ns_coefficients="original", adjust_lr_fn="match_rms_adamw")
    return {"adamw": AdamW(adamw_groups, fused=True), "muon": muon}


class Learner:
    """Optimises `network`. `ema.module` is the network that is validated and saved."""

    def __init__(
        self, fabric: Fabric, network: Network, teacher: Teacher | None, recipe: Recipe, *, compiled: bool = False
    ) -> None:
        self.fabric, self.network, self.recipe = fabric, network, recipe
        self.teacher = None if recipe.loss.cache_teacher else teacher
        self.objective = Objective(network, recipe.loss, teacher).train()
        freeze_encoder(network.encoder, recipe.optimiser)
        for module in [self.objective, self.teacher] if self.teacher else [self.objective]:
            module.to(fabric.device).to(memory_format=cast(Network, module.network).memory_format)
            if compiled:
                module.compile(dynamic=False)
        self._compute_terms = fabric.setup_module(self.objective)
        # The warm-up limits the EMA to the last fifth of the steps so far, so the initial weights soon leave it.
        self.ema = ModelEmaV3(network, recipe.optimiser.average_decay, use_warmup=True, warmup_gamma=5, warmup_power=1)
        self._parameters = list(self.objective.parameters())
        self.precision = select_precision(fabric.device, recipe.machine.precision)
        self.optimisers = create_optimisers(self.objective, recipe.optimiser)
        # float16 needs the scaler. In any precision it skips a step whose gradient overflows, with no synchronisation.
        self.scaler = torch.amp.GradScaler(fabric.device.type, init_scale=1024)
        self._run_pass: TrainingPass = self._run_forward_and_backward
        if recipe.machine.graphs and fabric.device.type == "cuda" and fabric.world_size == 1:
            self._run_pass = GraphedPass(self._run_pass, self._parameters)

    def train_step(self, batch: TrainingBatch, step: int, progress: float) -> dict[str, Tensor]:
        """Update the weights at `progress`, from 0 to 1, and return the loss terms without synchronising."""
        settings, optimisers = self.recipe.optimiser, self.optimisers.values()
        multiplier = compute_lr_multiplier(self.recipe.schedule, progress)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["peak_lr"] * multiplier
        task_weights = torch.tensor(compute_task_weights(self.recipe.loss, progress), dtype=torch.float32)
        tensors = [tensor for tensor in batch if tensor is not None]
        terms = self._run_pass(*tensors, task_weights.to(self.fabric.device, non_blocking=True))
        for optimiser in optimisers:
            self.scaler.unscale_(optimiser)
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, settings.clip_norm, foreach=True)
        if settings.clip_value:
            nn.utils.clip_grad_value_(self._parameters, settings.clip_value, foreach=True)
        for optimiser in optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        self.ema.update(self.network, step + 1)
        return terms

    def _run_forward_and_backward(self, *tensors: Tensor) -> dict[str, Tensor]:
        batch, task_weights = TrainingBatch(*tensors[:-1]), tensors[-1]
        with create_autocast(self.fabric.device, self.precision):  # networks return float32, so the losses are too
            targets = self.teacher(batch.clean) if self.teacher else None
            if batch.cached_logits is not None:
                targets = TeacherTargets(batch.cached_logits, batch.cached_features)
            terms = self._compute_terms(batch, targets, task_weights)
        self.fabric.backward(self.scaler.scale(torch.stack(list(terms.values())).sum()))
        return {name: term.detach() for name, term in terms.items()}

    @property
    def learning_rate(self) -> float:
        """The largest current learning rate."""
        return max(group["lr"] for group in self.optimisers["adamw"].param_groups)

    def has_finite_weights(self) -> bool:
        """False if a weight or buffer is not finite, or if the gradients have overflowed for many steps."""
        tensors = [tensor for tensor in self.network.state_dict().values() if tensor.is_floating_point()]
        return bool(nn.utils.get_total_norm(tensors, float("inf")).isfinite()) and self.scaler.get_scale() > 2**-10

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint. The optimisers' settings are left out, since the recipe has them."""
        state = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        return state | {name: optimiser.state_dict()["state"] for name, optimiser in self.optimisers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state[name])
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state[name]})

    def _get_stateful_parts(self) -> dict[str, Any]:
        return {"objective": self.objective, "ema": self.ema.module, "scaler": self.scaler}
