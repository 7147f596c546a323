import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

from endolens.models.network import Network, NetworkOutputs
from endolens.models.registry import build
from endolens.training.config.loading import build_recipe, read_config
from endolens.training.config.recipe import LossSettings, OptimiserSettings
from endolens.training.learner import Learner, create_optimisers, create_parameter_groups, freeze_encoder
from endolens.training.losses.objective import Objective, TrainingBatch


class ThreeLayerNetwork(Network):
    def __init__(self):
        super().__init__()
        self.encoder, self.mixer, self.head = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 24, 3), nn.Conv2d(24, 1, 1)

    def compute_outputs(self, image):
        return NetworkOutputs(self.head(self.mixer(self.encoder(image))).float(), None, None)


@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("large", {}, {"patch_embed.proj": 0.5**12, "blocks.0.attn.qkv": 0.5**11, "norm": 1}),
        ("pfnet", {"encoder": "convnext_atto"}, {"stem_0": 0.5**4, "stages_1.blocks.0.conv_dw": 0.5**2}),
    ],
)
def test_layer_decay_slows_the_earliest_layers_most(architecture, options, expected):
    objective = Objective(build(architecture, options), LossSettings(), None)
    groups = create_parameter_groups(objective, OptimiserSettings(learning_rate=2, encoder_rate=0.5, layer_decay=0.5))
    rates = {parameter: group["peak_lr"] for group in groups for parameter in group["params"]}
    encoder = objective.network.encoder
    assert {name: rates[encoder.get_submodule(name).weight] for name in expected} == expected
    assert {rates[parameter] for parameter in rates.keys() - set(encoder.parameters())} == {2}


def test_frozen_stages_keep_their_statistics_and_get_no_gradient():
    network = build("lite", {}).train()
    freeze_encoder(network.encoder, OptimiserSettings(frozen_encoder_fraction=0.5))
    network(torch.rand(2, 3, 64, 64)).logits.sum().backward()
    norms = [network.encoder.bn1, *(stage[0].bn1 for stage in network.encoder.blocks[:6])]
    expected = [False] * 4 + [True] * 3
    assert [norm.weight.grad is not None for norm in norms] == expected
    assert [bool(norm.running_mean.any()) for norm in norms] == expected


def test_muon_matches_torch_and_updates_only_layers_that_mix_channels():
    torch.manual_seed(0)
    network = ThreeLayerNetwork().to(memory_format=torch.channels_last)
    settings = OptimiserSettings(method="muon", weight_decay=0.1)
    muon = create_optimisers(Objective(network, LossSettings(), None), settings)["muon"]
    (weight,) = (parameter for group in muon.param_groups for parameter in group["params"])
    assert weight is network.mixer.weight
    initial, expected = weight.detach().clone(), nn.Parameter(weight.detach().flatten(1).clone())
    reference = torch.optim.Muon([expected], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    muon.param_groups[0]["lr"] = 0.1
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        expected.grad = weight.grad.flatten(1).clone()
        muon.step()
        reference.step()
    torch.testing.assert_close(weight.flatten(1), expected, rtol=0, atol=0.006)  # both compute in bfloat16
    assert (weight - initial).std() > 0.03


@pytest.mark.parametrize(("step", "expected_decay"), [(0, 0), (5, 0.5), (10_000, 0.996)])
def test_ema_decay_warms_up(step, expected_decay):
    network, image = ThreeLayerNetwork(), torch.rand(2, 3, 32, 32)
    learner = Learner(Fabric(accelerator="cpu"), network, None, build_recipe([read_config("lite")]))
    initial, mask = network.head.bias.item(), torch.zeros(2, 1, 32, 32)
    learner.train_step(TrainingBatch(image, image, mask, mask), step, 0.5)
    change = (learner.ema.module.head.bias.item() - initial) / (network.head.bias.item() - initial)
    assert change == pytest.approx(1 - expected_decay, abs=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_weight_is_detected(value):
    network = ThreeLayerNetwork()
    learner = Learner(Fabric(accelerator="cpu"), network, None, build_recipe([]))
    assert learner.has_finite_weights()
    network.mixer.weight.data[3, 2, 1, 0] = value
    assert not learner.has_finite_weights()
