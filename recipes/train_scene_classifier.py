"""Train the scene classifier on one CPU core, and export it to ONNX. See docs/explanation/scene-classifier.md."""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import onnx
import onnxscript.optimizer
import timm
import torch
from scene_augmentation import INPUT_SIZE, augment_view, render_document
from scene_data import IN_BODY_CLASSES, Sample, load_samples
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from endolens.export.exporter import OPSET
from endolens.export.graph_passes import store_in_half_precision, strip_trace_metadata
from endolens.media.resizing import resize_image
from endolens.results.scene import OUT_OF_BODY_CLASS

BACKBONE = "mobilenetv3_small_100.lamb_in1k"
FROZEN_STAGE_COUNT = 2
SAMPLES_PER_BATCH = {
    "landmarks": 11,
    "colonoscopy": 8,
    "edd2020": 4,
    "laparoscopy": 4,
    "synthetic": 1,
    "photographs": 17,
    "faces": 1,
    "documents": 2,
}
# Both offsets are chosen on validation images. The first makes the two error rates on augmented images about equal
# at IN_BODY_THRESHOLD. The second compensates for the colon class's fraction of each batch.
IN_BODY_LOGIT_OFFSET = -1.0
COLON_LOGIT_OFFSET = -0.5
METADATA = {
    "class_names": json.dumps([*IN_BODY_CLASSES, OUT_OF_BODY_CLASS]),
    "initial_weights": f"timm/{BACKBONE} (Apache-2.0, trained on ImageNet)",
    "data": "GastroVision, Kvasir-SEG, HyperKvasir, CVC-ClinicDB, BKAI-IGH NeoPolyp, PolypGen, EDD2020, DesmokeData, "
    "ImageNet, Labeled Faces in the Wild, and rendered colons and documents",
    "terms": "Non-commercial research and education only, as the training data's terms require. Not a medical device.",
}


class SceneNetwork(nn.Module):
    """MobileNetV3 with two linear heads: in-body or not, and the class given that the frame is in-body."""

    def __init__(self) -> None:
        super().__init__()
        backbone: Any = timm.create_model(BACKBONE, pretrained=True)
        stages = list(backbone.blocks)
        self.frozen = nn.Sequential(backbone.conv_stem, backbone.bn1, *stages[:FROZEN_STAGE_COUNT])
        self.frozen.requires_grad_(False)
        self.trainable = nn.Sequential(*stages[FROZEN_STAGE_COUNT:])
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(backbone.num_features, 1 + len(IN_BODY_CLASSES)))
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(backbone.pretrained_cfg[key]).view(3, 1, 1)) for key in ("mean", "std")
        )

    def compute_logits(self, image: Tensor) -> Tensor:
        """Map RGB uint8 (batch, height, width, 3) to the in-body logit, followed by those of IN_BODY_CLASSES."""
        normalized = (image.permute(0, 3, 1, 2).float() - self.mean) / self.std
        return self.head(self.trainable(self.frozen(normalized)).mean((2, 3), keepdim=True).flatten(1))

    def forward(self, image: Tensor) -> Tensor:
        logits = self.compute_logits(image)
        in_body = logits[:, :1].sigmoid()
        return torch.cat([in_body * logits[:, 1:].softmax(1), 1 - in_body], 1)


def generate_batches(samples: Sequence[Sample], rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield augmented images and their candidate classes. Landmarks are drawn by inverse square-root frequency."""
    groups = {source: [sample for sample in samples if sample.source == source] for source in SAMPLES_PER_BATCH}
    weights: dict[str, np.ndarray] = {source: np.ones(len(group)) for source, group in groups.items()}
    _, labels, counts = np.unique(
        [sample.class_names[0] for sample in groups["landmarks"]], return_inverse=True, return_counts=True
    )
    weights["landmarks"] = counts[labels] ** -0.5
    while True:
        batch = [
            groups[source][index]
            for source, count in SAMPLES_PER_BATCH.items()
            for index in rng.choice(len(groups[source]), count, p=weights[source] / weights[source].sum())
        ]
        candidates = encode_candidates(batch)
        views = [
            augment_view(sample.view, rng, is_in_body=is_in_body)
            for sample, is_in_body in zip(batch, candidates.any(1).tolist(), strict=True)
        ]
        yield torch.from_numpy(np.stack(views)), candidates


def encode_candidates(samples: Sequence[Sample]) -> Tensor:
    """Return a boolean (sample, in-body class) matrix. An out-of-body sample's row is all false."""
    return torch.tensor([[name in sample.class_names for name in IN_BODY_CLASSES] for sample in samples])


def compute_loss(logits: Tensor, candidates: Tensor) -> Tensor:
    """Binary cross-entropy, plus the negative log-likelihood of each in-body sample's candidate classes."""
    is_in_body = candidates.any(1)
    binary_loss = functional.binary_cross_entropy_with_logits(logits[:, 0], is_in_body.float())
    log_probabilities = logits[is_in_body, 1:].log_softmax(1).masked_fill(~candidates[is_in_body], -torch.inf)
    return binary_loss - 0.5 * log_probabilities.logsumexp(1).mean()


@torch.no_grad()
def report_validation(network: SceneNetwork, samples: Sequence[Sample]) -> None:
    """Print the errors on `samples`, unmodified and augmented, and the in-body logits nearest the wrong class."""
    rng = np.random.default_rng(0)
    candidates = encode_candidates(samples)
    is_in_body = candidates.any(1)
    variants = {
        "unmodified": [resize_image(sample.view, INPUT_SIZE, INPUT_SIZE) for sample in samples],
        "augmented": [
            augment_view(sample.view, rng, is_in_body=OUT_OF_BODY_CLASS not in sample.class_names) for sample in samples
        ],
    }
    for name, views in variants.items():
        logits = torch.cat([network.compute_logits(batch) for batch in torch.from_numpy(np.stack(views)).split(32)])
        inside, outside = logits[is_in_body, 0], logits[~is_in_body, 0]
        is_correct = candidates.gather(1, logits[:, 1:].argmax(1, keepdim=True))[candidates.sum(1) == 1]
        print(
            f"{name}: kept {(inside >= 0).sum()}/{len(inside)} (minimum logit {inside.min():.1f}), "
            f"blanked {(outside < 0).sum()}/{len(outside)} (maximum logit {outside.max():.1f}), "
            f"landmark accuracy {is_correct.float().mean():.3f}",
            flush=True,
        )


def train_network(samples: Sequence[Sample], step_count: int) -> SceneNetwork:
    """Return the exponential moving average (EMA) of the weights, in eval mode."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    documents = [Sample(render_document(rng), (OUT_OF_BODY_CLASS,), "documents") for _ in range(400)]
    network = SceneNetwork().to(memory_format=torch.channels_last)
    network.frozen.eval()
    averaged = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(1 - 8 / step_count), use_buffers=True)
    parameter_groups = [{"params": network.trainable.parameters()}, {"params": network.head.parameters()}]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [4e-4, 3e-3], step_count, pct_start=0.1)
    for step, (images, candidates) in enumerate(islice(generate_batches([*samples, *documents], rng), step_count)):
        loss = compute_loss(network.compute_logits(images), candidates)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        averaged.update_parameters(network)
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return cast(SceneNetwork, averaged.module.eval())


@torch.no_grad()
def apply_logit_offsets(network: SceneNetwork) -> None:
    bias = network.get_parameter("head.1.bias")
    bias[0] += IN_BODY_LOGIT_OFFSET
    bias[1 + IN_BODY_CLASSES.index("colon")] += COLON_LOGIT_OFFSET


def export_network(network: SceneNetwork, output_path: Path) -> None:
    image = torch.zeros(1, INPUT_SIZE, INPUT_SIZE, 3, dtype=torch.uint8)
    program = torch.onnx.export(
        network.to(memory_format=torch.contiguous_format),
        (image,),
        input_names=["image"],
        output_names=["probabilities"],
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    strip_trace_metadata(graph)
    _replace_spatial_means(graph)
    onnxscript.optimizer.remove_unused_nodes(model)
    store_in_half_precision(model.graph)
    onnx.helper.set_model_props(model, METADATA)
    onnx.save(model, output_path)


def _replace_spatial_means(graph: onnx.GraphProto) -> None:
    """Use GlobalAveragePool, which ONNX Runtime runs in its blocked memory layout, in place of ReduceMean."""
    for node in graph.node:
        if node.op_type == "ReduceMean":
            node.op_type = "GlobalAveragePool"
            del node.input[1:], node.attribute[:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_path", type=Path, help="the ONNX file to write")
    parser.add_argument("--steps", type=int, default=2500, dest="step_count")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    network = train_network(load_samples(arguments.data_directory, "train"), arguments.step_count)
    apply_logit_offsets(network)
    report_validation(network, load_samples(arguments.data_directory, "validation"))
    export_network(network, arguments.output_path)


if __name__ == "__main__":
    main()
