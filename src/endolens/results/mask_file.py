"""The PNG encoding of a result's mask."""

import io
import json

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from endolens.media.images import encode_image
from endolens.results.overlay import get_class_color
from endolens.results.result import Result


def encode_mask(result: Result) -> bytes:
    """Return the content of masks/NAME.png.

    For one class it is grey, with values 0 and 255. For several it is `result.class_map`, with the overlay's colours as
    its palette and the class names as a JSON list in the text chunk `classes`.
    """
    if len(result.class_names) == 1:
        return encode_image(result.mask, ".png")
    image, metadata, stream = Image.fromarray(result.class_map), PngInfo(), io.BytesIO()
    image.putpalette(
        [0, 0, 0, *(value for index in range(len(result.class_names)) for value in get_class_color(index))]
    )
    metadata.add_text("classes", json.dumps(result.class_names))
    image.save(stream, "PNG", pnginfo=metadata, bits=8, compress_level=1)
    return stream.getvalue()
