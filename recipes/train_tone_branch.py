"""Train a tone branch for `lite` on real smoke, with everything else frozen. Its masks do not change."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from frozen_networks import STORED_SIZE, create_parser, load_frozen_network, resize_batch, save_extended_network
from torch import Tensor

from endolens.degradation.apply import apply
from endolens.degradation.recipes import draw
from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.modelfile.info import ModelInfo
from endolens.models.blocks import resize_like
from endolens.models.lite.network import Lite
from endolens.models.lite.tone import ToneBranch, compute_pixel_statistics
from endolens.training.data.lighting import jitter_color

BATCH_SIZE, BLOCK_COUNT, STEP_COUNT = 4, 2, 3200
COLON_PATTERNS = (
    "train/*/images/*",
    "extra/gastrovision*/**/*.webp",
    "extra/sequences/images/*/*",
    "other/edd2020/images/*",
)
BATCH_COUNTS = {"smoke": 590, "smoke-free": 160, "transplanted": 150, "degraded": 400, "clean": 560, "soft": 400}
STEP_KINDS = (["smoke"], ["smoke", "transplanted", "smoke-free"], ["degraded"], ["clean"], ["soft"])
LEARNING_RATE, ERROR_OFFSET, TEACHER_WEIGHT = 6e-3, 0.03, 0.1
GATE_WEIGHT, CLEAN_WEIGHT = 0.3, 3.0
STRENGTH_SHIFT = 2.0
"""Subtracted from the strength logit after training, so that fewer clean validation frames are changed."""


def read_frames(*paths: Path) -> Tensor:
    """Return the images stacked along the channel axis, cropped to the field of view of the first: floats in 0..1."""
    images = [read_image(path) for path in paths]
    slices = find_field(images[0]).slices
    planes = [torch.tensor(resize_image(image[slices], STORED_SIZE, STORED_SIZE)).permute(2, 0, 1) for image in images]
    return torch.cat(planes) / 255


def crop_randomly(planes: Tensor, size: int, rng: random.Random) -> Tensor:
    """Flip, turn and, half of the time, crop (C, H, W). Padding would add black areas that no scope shows."""
    if rng.random() < 0.5:
        height, width = (rng.randint(STORED_SIZE * 55 // 100, STORED_SIZE) for _ in range(2))
        top, left = rng.randint(0, STORED_SIZE - height), rng.randint(0, STORED_SIZE - width)
        planes = planes[:, top : top + height, left : left + width]
    planes = F.interpolate(planes[None], size, mode="bilinear")[0]
    return planes.rot90(rng.randrange(4), (1, 2)).flip(rng.choice([[], [2]]))


def transplant_smoke(clean: Tensor, pairs: Tensor) -> Tensor:
    """Add to `clean` the smoke of other scenes, as the gain and offset that fit each pair over wide windows."""

    def blur(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 11, 1, 5, count_include_pad=False)

    smoky, source = F.avg_pool2d(pairs, 8).chunk(2, 1)
    covariance, variance = (blur(source * x) - blur(source) * blur(x) for x in (smoky, source))
    gain = ((covariance.sum(1, keepdim=True) + 2e-3) / (variance.sum(1, keepdim=True) + 3e-3)).clamp(0.2, 1.1)
    offset = blur(smoky) - gain * blur(source)
    gain, offset = (F.interpolate(blur(x), clean.shape[2:], mode="bilinear") for x in (gain, offset))
    return torch.where(clean.amax(1, keepdim=True) > 0.06, clean * gain + offset, clean).clamp(0, 1)


def make_batch(
    kind: str, pairs: list[Tensor], paths: list[Path], size: int, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Return the inputs and the targets of one batch of a kind in BATCH_COUNTS."""
    real = torch.stack([crop_randomly(rng.choice(pairs), size, rng) for _ in range(BATCH_SIZE)])
    if kind in ("smoke", "smoke-free"):
        if rng.random() < 0.35:
            jitter_color(real, rng)
        else:
            gains = [[rng.uniform(0.92, 1.08) for _ in range(3)] for _ in range(BATCH_SIZE)]
            real = (real * rng.uniform(0.8, 1.2) * torch.tensor(gains).repeat(1, 2)[..., None, None]).clamp(0, 1)
        smoky, clean = real.chunk(2, 1)
        return (clean.lerp(smoky, rng.uniform(0.7, 1.3)).clamp(0, 1) if kind == "smoke" else clean), clean
    clean = torch.stack([crop_randomly(read_frames(rng.choice(paths)), size, rng) for _ in range(BATCH_SIZE)])
    if rng.random() < 0.6:
        jitter_color(clean, rng)
    if kind == "soft":  # ordinary video frames are often soft, pale or overexposed, and must not be changed
        small = resize_batch(clean, rng.randint(size // 4, size))
        clean = F.interpolate(small, size, mode="bilinear").clamp(0, 1).pow(rng.uniform(0.7, 1.1))
        clean = (clean * rng.uniform(0.9, 1.4)).clamp(0, 1)
    if kind == "degraded":
        return apply(clean, draw("mixed", BATCH_SIZE, torch.Generator().manual_seed(rng.getrandbits(32)))), clean
    return (transplant_smoke(clean, real) if kind == "transplanted" else clean), clean


def subsample_pixels(images: Tensor) -> Tensor:
    """One pixel of each 4x4 block. Unlike a block's mean, it gives an unbiased estimate of the full-size error."""
    return images[..., 1::4, 2::4]


def compute_frozen_tensors(network: Lite, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return all that the tone branch and its loss need, in float16."""
    outputs, fine, coarse = network._compute_shared(inputs.contiguous(memory_format=torch.channels_last))
    detail = network.restoration.compute_detail(network.restoration.fine(fine))
    tensors = {
        "tone": network.restoration.tone(coarse),
        "statistics": compute_pixel_statistics(inputs),
        "coarse": coarse,
        "context": outputs.features,
        "detail": subsample_pixels(F.pixel_shuffle(detail, 4)),
        "input": subsample_pixels(inputs),
        "target": subsample_pixels(targets),
    }
    return {name: tensor.half().contiguous(memory_format=torch.channels_last) for name, tensor in tensors.items()}


def cache_batches(network: Lite, size: int, data_directory: Path, cache_directory: Path) -> None:
    teacher, teacher_info = load_frozen_network("fast")
    smoky_paths = sorted(data_directory.glob("smoke/train/images/*"))
    pairs = [read_frames(path, path.parent.with_name("clean") / path.name) for path in smoky_paths]
    paths = sorted(path for pattern in COLON_PATTERNS for path in data_directory.glob(pattern))
    kinds = [kind for kind, count in BATCH_COUNTS.items() for _ in range(count)]
    random.Random(0).shuffle(kinds)
    for index, kind in enumerate(kinds):
        if (path := cache_directory / f"{kind}.{index}.pt").exists():
            continue
        inputs, targets = make_batch(kind, pairs, paths, size, random.Random(index))
        tensors = compute_frozen_tensors(network, inputs, targets)
        if kind == "smoke":
            small = resize_batch(inputs, teacher_info.input_size)
            change = F.interpolate(teacher(small).restored - small, size, mode="bilinear")
            tensors["teacher"] = subsample_pixels(inputs + change).clamp(0, 1).half()
        torch.save(tensors, path)


def restore_cached(branch: ToneBranch, batch: dict[str, Tensor]) -> Tensor:
    """Return the subsampled restored frames, as `Lite.compute_outputs` would make them."""
    tone, gate = branch(batch["tone"], batch["statistics"], batch["coarse"], batch["context"])
    gain, offset, gate = resize_like(torch.cat([tone, gate], 1), batch["input"]).split(3, 1)
    return batch["input"] * (1 + gain) + offset + gate * batch["detail"]


def compute_rmse(restored: Tensor, target: Tensor) -> Tensor:
    return ((restored - target).square().mean((1, 2, 3)) + 1e-5).sqrt()


def train_branch(branch: ToneBranch, cache_directory: Path, step_count: int) -> None:
    """Each step takes one cached batch of each kind in STEP_KINDS."""
    paths = {kind: sorted(cache_directory.glob(f"{kind}.*.pt")) for kind in BATCH_COUNTS}
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(branch.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count, pct_start=0.05)
    strength_logits: list[Tensor] = []
    branch.strength.register_forward_hook(lambda *arguments: strength_logits.append(arguments[2].flatten()))
    branch.train().requires_grad_(True)
    for _ in range(step_count):
        kinds = [rng.choice(choices) for choices in STEP_KINDS]
        parts = [torch.load(rng.choice(paths[kind]), weights_only=True, mmap=True) for kind in kinds]
        batch = {name: torch.cat([part[name] for part in parts]).float() for name in parts[-1]}
        restored = restore_cached(branch, batch)
        errors = compute_rmse(restored, batch["target"])
        # The logarithm makes the loss a mean PSNR, and its offset keeps clean frames from dominating it.
        loss = (errors + ERROR_OFFSET).log().mean()
        loss += TEACHER_WEIGHT * (compute_rmse(restored[:BATCH_SIZE], parts[0]["teacher"]) + ERROR_OFFSET).log().mean()
        input_errors = (batch["input"] - batch["target"]).square().mean((1, 2, 3)).sqrt()
        is_clean, is_degraded = input_errors == 0, input_errors > 0.04
        weights = CLEAN_WEIGHT * is_clean + is_degraded
        loss += GATE_WEIGHT * F.binary_cross_entropy_with_logits(strength_logits.pop(), is_degraded.float(), weights)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(branch.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    branch.eval()


def save_model(path: Path, network: Lite, info: ModelInfo, data_directory: Path) -> None:
    network.tone.strength.bias.data -= STRENGTH_SHIFT
    # Only frames that served as labels count as seen. The clean frames taught nothing about their own masks.
    frame_paths = data_directory.glob("smoke/train/*/*")
    data = "DesmokeData, EDD2020, GastroVision and PolypGen sequences 11 to 15"
    save_extended_network(path, network, info, frame_paths, "tone branch", data)


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    torch.manual_seed(0)
    network, info = load_frozen_network(arguments.model, tone_blocks=BLOCK_COUNT)
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)
    cache_batches(network, info.input_size, arguments.data_directory, arguments.cache_directory)
    train_branch(network.tone, arguments.cache_directory, STEP_COUNT)
    save_model(arguments.output, network, info, arguments.data_directory)


if __name__ == "__main__":
    main()
