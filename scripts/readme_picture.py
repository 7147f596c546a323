"""Render the README's image from the files of a demo run.

endolens demo && python scripts/readme_picture.py endolens-demo docs/images/demo.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from endolens.core.files import write_bytes
from endolens.media.field_of_view import find_field
from endolens.media.images import encode_image, read_image

COLUMNS = {"original": "input/{}.png", "overlay": "overlays/{}.jpg", "restored": "restored/{}.png"}
WIDTH, HEIGHT, GAP, CAPTION = 414, 360, 12, 34


def compose_sheet(demo_directory: Path, stills: list[str]) -> Image.Image:
    size = len(COLUMNS) * (WIDTH + GAP) + GAP, len(stills) * (HEIGHT + CAPTION) + CAPTION + GAP
    sheet = Image.new("RGB", size, (8, 8, 8))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(19)
    for row, still in enumerate(stills):
        images = {
            name: read_image(demo_directory / path.format(f"synthetic-{still}")) for name, path in COLUMNS.items()
        }
        field = find_field(images["original"])
        for column, (name, pixels) in enumerate(images.items()):
            left, top = GAP + column * (WIDTH + GAP), CAPTION + row * (HEIGHT + CAPTION)
            sheet.paste(Image.fromarray(pixels[field.slices]).resize((WIDTH, HEIGHT)), (left, top))
            draw.text((left + WIDTH / 2, top - 8), f"{still.title()}: {name}", "white", font, "ms")
    label = "SYNTHETIC frames from endolens demo, not from a patient"
    draw.text((sheet.width / 2, sheet.height - GAP), label, "silver", font, "ms")
    return sheet


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the directory that `endolens demo` wrote")
    parser.add_argument("output", type=Path)
    parser.add_argument("--degraded", choices=("blur", "fog", "glare"), default="glare", help="the second row")
    arguments = parser.parse_args()
    sheet = compose_sheet(arguments.demo, ["clear", arguments.degraded])
    write_bytes(arguments.output, encode_image(np.asarray(sheet), arguments.output.suffix, 84))
