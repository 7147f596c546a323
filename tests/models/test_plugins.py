"""Plug-in networks, from registration to evaluation. The U-Net and its entry point are those of the manual."""

import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from manual import ROOT, read_code_blocks, read_shell_lines, run_shell
from torch import nn

import endolens
from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.export import export_onnx
from endolens.media.images import write_image
from endolens.modelfile import ClassSpec, architectures, get_architecture, read_model_info
from endolens.models import build, describe, load_network, save_network
from endolens.models.pretrained import load_pretrained_encoder

PAGE = ROOT / "docs/how-to/plug-in-networks.md"
CLASS_COLORS = {"yellow": (230, 220, 60), "blue": (60, 80, 230)}


class TinyNetwork(nn.Sequential):
    def __init__(self, class_count, width: int = 8, activation=nn.ReLU, pretrained=False):
        super().__init__(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), activation())
        self.append(nn.Conv2d(width, class_count, 1))
        if pretrained:
            nn.init.ones_(self[0].weight)


class FlatteningNetwork(nn.Conv2d):
    """`view` raises on a channels_last tensor."""

    def __init__(self):
        super().__init__(3, 4, 1)

    def forward(self, image):
        return super().forward(image).view(len(image), -1).view(-1, 4, *image.shape[2:])[:, :1]


class DataDependentNetwork(nn.Module):
    def forward(self, image):
        return image[:, :1] if image.mean() > 0.5 else image[:, 1:2]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(architectures, "_registered_plugins", {})


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Install the module `my_networks` as pip does, with a .dist-info directory, and return the directory."""

    def install(source, entry_points):
        (metadata_directory := tmp_path / "site/my_networks-1.0.dist-info").mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: my-networks\nVersion: 1.0\n")
        lines = [f"{name} = {value}" for name, value in entry_points.items()]
        (metadata_directory / "entry_points.txt").write_text("\n".join(["[endolens.architectures]", *lines]))
        (tmp_path / "site/my_networks.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")
        return tmp_path / "site"

    yield install
    sys.modules.pop("my_networks", None)


@pytest.fixture
def install_unet(install_package):
    project = tomllib.loads(read_code_blocks(PAGE, "toml")[0])["project"]
    install_package(read_code_blocks(PAGE, "python")[0], project["entry-points"]["endolens.architectures"])


@pytest.fixture
def dataset(tmp_path):
    """A yellow and a blue square on pink. masks/ has the yellow one, and masks_NAME/ has each."""
    rng, directory = np.random.default_rng(0), tmp_path / "my-dataset"
    for index in range(10):
        image = rng.integers(0, 30, (64, 64, 3), np.uint8) + np.uint8([170, 70, 70])
        for left, (name, color) in zip((4, 36), CLASS_COLORS.items(), strict=True):
            mask, top = np.zeros((64, 64), bool), rng.integers(4, 36)
            mask[top : top + 24, left : left + 24] = True
            image[mask] = color
            for mask_directory in [f"masks_{name}", *(["masks"] if name == "yellow" else [])]:
                write_image(directory / mask_directory / f"{index}.png", mask)
        write_image(directory / "images" / f"{index}.png", image)
    return directory


def save_plugin(name, path):
    network = build(name)
    save_network(path, network, describe(name, network, 32))
    return path


def test_manual_commands_run_the_unet_from_its_entry_point(
    install_unet, dataset, tmp_path, monkeypatch, run_command_in_process, run_command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-test-set").symlink_to(dataset)
    write_image(tmp_path / "frame.jpg", np.full((64, 64, 3), 150, np.uint8))
    run_shell([line for line in read_shell_lines(PAGE) if line.startswith("endolens ")], run_command_in_process)
    info = read_model_info(tmp_path / "unet-run/model.safetensors")
    assert (info.architecture, info.options, info.restores) == ("unet", {"encoder": "resnet18"}, False)
    assert "my_networks" not in info.to_metadata()["endolens"]
    assert (tmp_path / "unet-scores/summary.json").exists()
    exported, trained = (endolens.load(model)("frame.jpg").probability for model in ("unet.onnx", "unet-run"))
    np.testing.assert_allclose(exported, trained, atol=2e-3)

    # A new process does not have the package on its path.
    run_command("predict", "frame.jpg", "--model", "unet.onnx", "-o", "without-plugin")
    assert (tmp_path / "without-plugin/findings.csv").read_text() == (
        tmp_path / "unet-results/findings.csv"
    ).read_text()


def test_unet_trains_two_classes_from_a_one_class_run(install_unet, dataset, tmp_path):
    settings = {"size": 64, "steps": 1, "batch_size": 2, "device": "cpu"}
    endolens.train(dataset, tmp_path / "one", model="unet", from_scratch=True, teacher="fast", **settings)
    info = endolens.train(dataset, tmp_path / "two", init=tmp_path / "one", classes=list(CLASS_COLORS), **settings)
    assert (info.architecture, info.class_names) == ("unet", ("yellow", "blue"))
    assert endolens.load(tmp_path / "two")(dataset / "images/0.png").mask.shape == (2, 64, 64)


def test_registered_module_learns_two_classes(dataset, tmp_path, run_command_in_process):
    endolens.register_architecture("tiny", TinyNetwork)
    run_command_in_process(
        *("train", dataset, "-o", tmp_path / "run", "--model", "tiny", "--classes", "yellow,blue", "--device", "cpu"),
        *("--size", 64, "--steps", 120, "--batch-size", 4, "--set", "network.width=16"),
        *("--set", "optimiser.learning_rate=0.05", "--set", "data.augment=none"),
    )
    run_command_in_process("export", tmp_path / "run", "-o", model := tmp_path / "tiny.onnx")
    run_command_in_process("evaluate", dataset, "--model", model, "--classes", "yellow,blue", "-o", tmp_path / "scores")
    (scores,) = json.loads((tmp_path / "scores/summary.json").read_text())["datasets"].values()
    assert min(scores["classes"][name]["dice"] for name in CLASS_COLORS) > 0.8


def test_plugin_that_needs_contiguous_tensors_trains_and_predicts(dataset, tmp_path):
    endolens.register_architecture("flat", FlatteningNetwork)
    endolens.train(dataset, tmp_path / "run", model="flat", size=64, steps=1, batch_size=2, device="cpu")
    assert endolens.load(tmp_path / "run")(dataset / "images/0.png").probability.shape == (64, 64)


def test_plugin_run_serves_as_teacher(dataset, tmp_path):
    endolens.register_architecture("tiny", TinyNetwork)
    settings = {"size": 64, "steps": 1, "batch_size": 2, "device": "cpu"}
    endolens.train(dataset, run := tmp_path / "run", model="tiny", **settings)
    student = endolens.train(dataset, tmp_path / "student", init="fast", teacher=run, **settings)
    assert "distilled from tiny" in student.training.method


def test_options_are_the_data_parameters_of_the_factory(tmp_path):
    endolens.register_architecture("tiny", TinyNetwork)
    network, classes = build("tiny", {"width": 4}, 2), [ClassSpec(name="a"), ClassSpec(name="b")]
    save_network(tmp_path / "model.safetensors", network, describe("tiny", network, 32, classes=classes))
    loaded, info = load_network(tmp_path)
    assert info.options == {"width": 4}
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())
    for options, message in [
        ({"widht": 4}, "mean 'width'"),
        ({"width": "a"}, "integer"),
        ({"pretrained": 1}, "Unknown"),
    ]:
        with pytest.raises(UsageError, match=message):
            build("tiny", options)


def test_pretrained_weights_load_only_on_request():
    endolens.register_architecture("tiny", TinyNetwork)
    weight = (network := build("tiny")).module[0].weight
    assert not (weight == 1).any()
    load_pretrained_encoder(network)
    assert (weight == 1).all()
    with pytest.raises(UsageError, match=r"--encoder-weights.*'tiny'"):
        load_pretrained_encoder(network, "weights.pt")


@pytest.mark.parametrize(
    ("factory", "class_count", "message"),
    [
        (lambda: 1 / 0, 1, r"failed to build.*ZeroDivisionError at .*test_plugins\.py:\d+"),
        (lambda: "text", 1, "returned str, not a torch.nn.Module"),
        (lambda: nn.Conv2d(3, 1, 1), 2, "needs a parameter class_count"),
        (lambda: nn.Conv2d(3, 5, 1), 1, r"shape \(B, 1, h, w\), got \(1, 5, 32, 32\)"),
        (lambda: nn.MaxPool2d(1, return_indices=True), 1, "got tuple"),
        (lambda: nn.Conv2d(4, 1, 1), 1, "failed in its forward pass"),
    ],
)
def test_invalid_plugin_is_named(factory, class_count, message):
    endolens.register_architecture("mine", factory)
    with pytest.raises(EndolensError, match=f"plug-in 'mine'.*{message}"):
        build("mine", class_count=class_count)(torch.zeros(1, 3, 32, 32))


def test_untraceable_plugin_is_named_and_nothing_is_written(tmp_path):
    endolens.register_architecture("mine", DataDependentNetwork)
    with pytest.raises(EndolensError, match="'mine' cannot be exported to ONNX"):
        export_onnx(save_plugin("mine", tmp_path / "model.safetensors"), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("name", ["lite", "fast", "a/b", "run.onnx", ""])
def test_reserved_and_path_like_names_are_rejected(name):
    with pytest.raises(UsageError, match="name must be"):
        endolens.register_architecture(name, TinyNetwork)


def test_broken_entry_point_does_not_affect_other_models(install_package, caplog):
    site = install_package("import absent_dependency", {"broken": "my_networks:Net", "lite": "my_networks:Net"})
    with pytest.raises(EndolensError, match=r"'broken' failed to load from my_networks:Net.*absent_dependency"):
        build("broken")
    assert "Ignoring the architecture 'lite' of my-networks" in caplog.text
    assert build("lite", {"encoder": "test_resnet"}).restores
    code = (
        "import sys; from endolens.workflows.catalogue import describe_models; print(*describe_models([]));"
        "assert not {'torch', 'my_networks'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "broken: a plug-in from the package my-networks" in output and "lite: the default" in output


@pytest.mark.parametrize("architecture", ["tiny", "my_networks:Net"])
def test_model_file_of_a_missing_plugin_imports_nothing(architecture, install_package, tmp_path):
    install_package("Net = None", {})
    network = build("lite", {"encoder": "test_resnet"})
    save_network(tmp_path / "model.safetensors", network, describe(architecture, network, 32))
    with pytest.raises(FileError, match=f"not installed.*If '{architecture}' is a plug-in, install its package"):
        endolens.load(tmp_path)
    assert "my_networks" not in sys.modules


def test_run_directory_takes_precedence_over_a_plugin_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    endolens.register_architecture("tiny", TinyNetwork, preset="large")
    assert get_architecture("tiny").preset == "large"
    with pytest.raises(EndolensError, match="No weights ship for 'tiny'"):
        load_network("tiny")
    save_plugin("tiny", tmp_path / "tiny/model.safetensors")
    assert load_network("tiny")[1].architecture == "tiny"
