"""Ship a trained model inside the package, as its weights and an ONNX graph that reads them."""

import argparse

from endolens.export.exporter import export_onnx
from endolens.modelfile.architectures import BUNDLED_MODELS
from endolens.modelfile.locate import INT8_GRAPHS, locate_model
from endolens.models.storage import load_network, save_network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BUNDLED_MODELS)
    parser.add_argument("model", help="a run directory or a model file")
    parser.add_argument("--int8", action="store_true", help="store the large weights in 8 bits, not 16")
    arguments = parser.parse_args()
    network, info = load_network(arguments.model)
    weights_path = locate_model(arguments.name, for_torch=True)
    save_network(weights_path, network, info, half=True, int8=arguments.int8)
    for path, int8 in ((locate_model(arguments.name), False), (INT8_GRAPHS.get(arguments.name), True)):
        if path:
            difference = export_onnx(weights_path, path, restore_switch=True, link_weights=True, int8=int8)
            print(f"Wrote {path}. Its largest difference from torch is {difference:.1e}.")
