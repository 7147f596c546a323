"""EndoCaver's eager forward pass with fused attention, against the same weights with plain attention."""

import argparse
import statistics
import time

import torch

from endolens.models.registry import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    networks = {"fused": build("endocaver").eval(), "plain": build("endocaver", {"fused_attention": False}).eval()}
    networks["plain"].load_state_dict(networks["fused"].state_dict())
    images = torch.rand(arguments.batch, 3, arguments.size, arguments.size)
    seconds: dict[str, list[float]] = {name: [] for name in networks}
    with torch.inference_mode():
        fused, plain = (network(images).logits for network in networks.values())  # also the warm-up
        for _ in range(arguments.rounds):
            for name, network in networks.items():
                start = time.perf_counter()
                network(images)
                seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{arguments.size} pixels, batch {arguments.batch}, {torch.get_num_threads()} threads")
    for name, median in medians.items():
        print(f"{name}: {1000 * median:.0f} ms")
    print(f"fused is {medians['plain'] / medians['fused']:.2f} times as fast")
    print(f"largest difference in the logits: {(fused - plain).abs().max():.1e}")


if __name__ == "__main__":
    main()
