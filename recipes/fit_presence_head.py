"""Fit a presence head on the frozen features of a polyp model. Its outlines do not change."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from frozen_networks import STORED_SIZE, create_parser, load_frozen_network, resize_batch, save_extended_network
from torch import Tensor

from endolens.degradation.apply import apply
from endolens.degradation.recipes import draw
from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.models.blocks import resize_like
from endolens.models.network import Network
from endolens.models.presence import PresenceHead
from endolens.training.data.augmentation import augment_batch
from endolens.training.data.lighting import jitter_color

BATCH_SIZE = 4
FIT_BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 32, 2e-3, 0.5
WIDTH, EPOCH_COUNT, TEACHER_WEIGHT, DROPOUT = 32, 5, 0.25, 0.2


class SampleSource(NamedTuple):
    pattern: str
    labels: str
    """masks; negative; or positive, for frames that are known to hold a polyp and have no mask."""
    lite_count: int
    large_count: int
    """The number of augmented samples drawn for each architecture."""
    plain_fraction: float
    """The fraction that gets only flips and a colour change. The models have memorised their own training frames."""


SOURCES = {
    "gastrovision-polyps": SampleSource("extra/gastrovision-polyps/*", "positive", 2000, 330, 0.6),
    "gastrovision": SampleSource("extra/gastrovision/*/*", "negative", 2800, 560, 0.6),
    "scenes": SampleSource("other/scenes/[cr]*/*", "negative", 700, 80, 0.6),
    "sequences": SampleSource("extra/sequences/images/*/*", "masks", 1100, 180, 0.6),
    "kvasir": SampleSource("train/kvasir/images/*", "masks", 700, 60, 0.15),
    "clinicdb": SampleSource("train/clinicdb/images/*", "masks", 550, 50, 0.15),
    "bkai": SampleSource("train/bkai/images/*", "masks", 700, 50, 0.15),
    "polypgen": SampleSource("train/polypgen/images/*", "masks", 1000, 90, 0.15),
    "polyp-free": SampleSource("train/polyp-free/images/*", "negative", 2000, 200, 0.15),
}


def read_planes(path: Path, mask_path: Path | None) -> Tensor:
    """Return RGB and the mask, cropped to the field of view: (4, STORED_SIZE, STORED_SIZE) uint8."""
    image = read_image(path)
    mask = read_image(mask_path)[..., :1] if mask_path else np.zeros_like(image[..., :1])
    planes = np.concatenate([image, mask], 2)[find_field(image).slices]
    return torch.from_numpy(resize_image(planes, STORED_SIZE, STORED_SIZE)).permute(2, 0, 1)


def label_positive_frames(paths: list[Path], output_directory: Path) -> None:
    """Write a mask for each frame from the teachers' mean logits, with a lower threshold for a faint polyp."""
    (large, _), *others = map(load_frozen_network, ("large", "fast", "lite"))
    large.set_input_size(280)
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        if (mask_path := output_directory / f"{path.stem}.png").exists():
            continue
        image = read_planes(path, None)[None, :3] / 255
        teachers = [(large, 280, 0.5), *((network, info.input_size, 0.25) for network, info in others)]
        logits = sum(
            weight * resize_like(network.compute_mask(resize_batch(image, size)).logits, image)
            for network, size, weight in teachers
        )[0, 0].numpy()
        pixels = read_image(path)
        mask, field = np.zeros(pixels.shape[:2], np.uint8), find_field(pixels)
        mask[field.slices] = 255 * (cv2.resize(logits, field.size) > min(0, logits.max() - 2))
        cv2.imwrite(str(mask_path), mask)


def get_mask_path(path: Path, source: SampleSource, cache_directory: Path) -> Path | None:
    if source.labels == "positive":
        return cache_directory / "masks" / f"{path.stem}.png"
    if source.labels == "masks":
        index = len(path.parts) - 1 - path.parts[::-1].index("images")
        return Path(*path.parts[:index], "masks", *path.parts[index + 1 :]).with_suffix(".png")
    return None


def generate_batches(samples: list[tuple[str, Path]], size: int, cache_directory: Path) -> Iterator[tuple]:
    """Yield each batch's samples, images and masks."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    groups: dict[bool, list[tuple[str, Path]]] = {True: [], False: []}
    for sample in samples:
        group = groups[is_plain := rng.random() < SOURCES[sample[0]].plain_fraction]
        group.append(sample)
        if len(group) < BATCH_SIZE:
            continue
        groups[is_plain] = []
        planes = torch.stack([read_planes(p, get_mask_path(p, SOURCES[name], cache_directory)) for name, p in group])
        if is_plain:
            planes = resize_batch(planes / 255, size).rot90(rng.randrange(4), (2, 3)).flip(rng.choice([[], [3]]))
            images, masks = planes[:, :3].contiguous(), planes[:, 3:]
            jitter_color(images, rng)
        else:
            images, masks = augment_batch("scopes", planes[:, :3], planes[:, 3:], size, generator)
        images = apply(images.contiguous(), draw("field", len(images), generator, severity=0.7, probability=0.2))
        yield group, images.contiguous(memory_format=torch.channels_last), masks


def compute_head_inputs(network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features and logits that the network gives its presence head."""
    captured: list[tuple[Tensor, Tensor]] = []
    with network.presence.register_forward_pre_hook(lambda _, inputs: captured.append(inputs)):
        network.compute_mask(images)
    return captured[0]


def list_samples(data_directory: Path, architecture: str) -> list[tuple[str, Path]]:
    rng, samples = random.Random(0), []
    for name, source in SOURCES.items():
        paths = sorted(data_directory.glob(source.pattern))
        count = source.large_count if architecture == "large" else source.lite_count
        samples += [(name, path) for path in paths * (count // len(paths)) + rng.sample(paths, count % len(paths))]
    rng.shuffle(samples)
    return samples


def cache_candidates(network: Network, size: int, samples: list[tuple[str, Path]], cache_directory: Path) -> None:
    """Store the head's inputs, the mask and the teacher's logits of each augmented sample that has a region."""
    teacher, teacher_info = load_frozen_network("fast")
    for index, (group, images, masks) in enumerate(generate_batches(samples, size, cache_directory.parent)):
        features, logits = compute_head_inputs(network, images)
        rows = (logits.amax((1, 2, 3)) > 0).nonzero()[:, 0]
        if len(rows):
            teacher_logits = teacher.compute_mask(resize_batch(images[rows], teacher_info.input_size)).logits
            batch = {
                "features": features[rows].half(),
                "logits": logits[rows].half(),
                "mask": F.interpolate(masks[rows], logits.shape[2:], mode="area").half(),
                "teacher": resize_like(teacher_logits, logits).half(),
                "names": [[group[row][0], group[row][1].stem] for row in rows],
            }
            torch.save(batch, cache_directory / f"{index:05}.pt")


class Candidates(NamedTuple):
    """The regions of one cached sample."""

    features: Tensor
    logits: Tensor
    cell_weights: Tensor
    """(regions, h * w): each region's mean of the stretched presence map, as weights on its cells."""
    targets: Tensor
    """(regions, 3): the label, the teacher's confidence, and the weight in the loss."""
    name: list[str]


def compute_cell_weights(regions: Tensor, grid_size: int) -> Tensor:
    """Map boolean regions (R, H, H) to the weights (R, grid_size ** 2) that give a bilinear map's mean over each."""
    basis = F.interpolate(torch.eye(grid_size)[None], regions.shape[-1], mode="linear")[0]
    weights = (basis @ regions.float() @ basis.T).flatten(1)
    return weights / weights.sum(1, keepdim=True)


def load_candidates(cache_directory: Path) -> list[Candidates]:
    samples = []
    for path in sorted(cache_directory.glob("*.pt")):
        batch = torch.load(path, weights_only=True)
        for features, logits, mask, teacher, name in zip(*batch.values(), strict=True):
            count, labels = cv2.connectedComponents((logits[0] > 0).numpy().view(np.uint8))
            regions = torch.from_numpy(labels) == torch.arange(1, count).view(-1, 1, 1)
            areas = regions.sum((1, 2))
            overlaps = (regions * mask.float()).sum((1, 2))
            # A region that holds a whole polyp is true, even if it also takes in the fold around it.
            is_true = (overlaps > 0.3 * areas) | (overlaps > 0.5 * mask.float().sum() + 1)
            is_clear = is_true | (overlaps < 0.05 * areas)
            teacher_confidence = (torch.where(regions, teacher.float(), -20).amax((1, 2)) - 1.5).sigmoid()
            weights = is_clear * (areas / (0.002 * labels.size)).clamp(max=1).sqrt()
            targets = torch.stack([is_true.float(), teacher_confidence, weights], 1)
            samples.append(
                Candidates(features, logits, compute_cell_weights(regions, features.shape[-1]), targets, name)
            )
    return samples


def compute_region_logits(head: PresenceHead, samples: list[Candidates]) -> Tensor:
    features = torch.stack([sample.features for sample in samples]).float()
    mean = head.project[0].running_mean.view(1, -1, 1, 1)  # dropout replaces whole channels by their mean
    features.lerp_(mean, 1 - F.dropout(torch.ones(*features.shape[:2], 1, 1), DROPOUT))
    presence = head(features, torch.stack([sample.logits for sample in samples]).float()).flatten(1)
    return torch.cat([sample.cell_weights @ cells for sample, cells in zip(samples, presence, strict=True)])


def fit_head(samples: list[Candidates]) -> PresenceHead:
    torch.manual_seed(0)
    head = PresenceHead(len(samples[0].features), WIDTH).to(memory_format=torch.channels_last)
    # Standardise by the candidates' own cells, and keep that fixed.
    cells = torch.cat([sample.cell_weights @ sample.features.float().flatten(1).T for sample in samples])
    head.project[0].running_mean.copy_(cells.mean(0))
    head.project[0].running_var.copy_(cells.var(0))
    head.eval()
    batch_count = len(samples) // FIT_BATCH_SIZE
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, EPOCH_COUNT * batch_count, pct_start=0.1)
    for _ in range(EPOCH_COUNT):
        for rows in torch.randperm(len(samples)).split(FIT_BATCH_SIZE)[:batch_count]:
            batch = [samples[row] for row in rows]
            labels, teacher_confidence, weights = torch.cat([sample.targets for sample in batch]).T
            logits = compute_region_logits(head, batch)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(
                logits, labels.lerp(teacher_confidence, TEACHER_WEIGHT), weights
            ).backward()
            optimizer.step()
            schedule.step()
    return head.requires_grad_(False)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--min-confidence", type=float, default=0.5, help="the default to store in the model file")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    network, info = load_frozen_network(arguments.model, presence_width=WIDTH)
    samples = list_samples(arguments.data_directory, info.architecture)
    cache_directory = arguments.cache_directory / info.architecture
    if not cache_directory.exists():
        positive_paths = sorted({path for name, path in samples if SOURCES[name].labels == "positive"})
        label_positive_frames(positive_paths, arguments.cache_directory / "masks")
        (partial_directory := cache_directory.with_suffix(".partial")).mkdir(exist_ok=True)
        cache_candidates(network, info.input_size, samples, partial_directory)
        partial_directory.rename(cache_directory)
    network.presence = fit_head(load_candidates(cache_directory))
    info = info.replace(min_confidence=arguments.min_confidence)
    data = "GastroVision (its polyps model-labelled) and PolypGen sequences 11 to 15"
    save_extended_network(arguments.output, network, info, (path for _, path in samples), "presence head", data)


if __name__ == "__main__":
    main()
