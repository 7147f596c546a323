"""Running an exported model in ONNX Runtime."""

import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from endolens.core.arrays import Pixels
from endolens.core.errors import FileError, UsageError
from endolens.core.parallel import get_core_count
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.runtimes.providers import CPU_PROVIDER, ExecutionProvider, check_profile, find_provider
from endolens.modelfile.info import ModelInfo


def _create_options(path: Path, threads: int, batch: int | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Idle threads would otherwise spin between frames, on the cores that decoding and encoding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A bundled graph reads its weights from the safetensors file beside it.
    directory = os.fsencode(path.parent.absolute())
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", directory)
    if batch:
        options.add_free_dimension_override_by_name("batch", batch)
    return options


def open_session(path: Path, threads: int, batch: int | None = 1) -> onnxruntime.InferenceSession:
    """Open the ONNX file `path` on `threads` cores. `batch` fixes the batch size, and None leaves it dynamic."""
    options = _create_options(path, threads, batch)
    try:
        return onnxruntime.InferenceSession(path.read_bytes(), options, [CPU_PROVIDER.name], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise FileError(path, f"not a readable ONNX model ({str(error)[:200]})") from error


def _open_device_session(path: Path, provider: ExecutionProvider, input_size: int) -> onnxruntime.InferenceSession:
    """Open the valid model `path` on `provider`. Raises UsageError unless a trial run uses that provider."""
    if provider.name == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()  # finds the CUDA and cuDNN libraries that pip installed
    options = _create_options(path, 1, 1)
    options.enable_mem_pattern = False  # DirectML requires this
    options.log_severity_level = 3  # the log has the cause if a provider's library fails to load
    with tempfile.TemporaryDirectory() as directory:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(directory, "profile"))
        providers = [(provider.name, provider.options), CPU_PROVIDER.name]  # shape arithmetic stays on the CPU
        try:
            session = onnxruntime.InferenceSession(path.read_bytes(), options, providers, enable_fallback=False)
            session.disable_fallback()
            session.run(None, {"image": np.zeros((1, 3, input_size, input_size), np.float32)})
        except Exception as error:
            raise UsageError(f"{provider.name} cannot run {path}: {str(error)[:400]}") from error
        check_profile(Path(session.end_profiling()), provider)
    return session


def read_onnx_info(path: Path) -> ModelInfo:
    """Return the metadata of the plain or end-to-end ONNX export `path`. Raises FileError."""
    return _read_model_info(open_session(path, 1), path, accepts_end_to_end=True)


def _read_model_info(session: onnxruntime.InferenceSession, path: Path, accepts_end_to_end: bool = False) -> ModelInfo:
    """Return the metadata, checked against the graph so that a damaged file fails at load and not on each frame."""
    try:
        info = ModelInfo.from_metadata(session.get_modelmeta().custom_metadata_map, path)
        input_shape = {each.name: each.shape for each in session.get_inputs()}.get("image", ())
        output_shapes = {each.name: each.shape for each in session.get_outputs()}
    except UnicodeDecodeError as error:
        raise FileError(path, "its endolens metadata is damaged") from error
    if "mask" in output_shapes:
        if accepts_end_to_end:
            return info
        raise FileError(path, "an end-to-end export is for use without endolens; export it without --end-to-end")
    if not (
        _matches_shape(input_shape, (1, 3, info.input_size, info.input_size))
        and output_shapes.keys() >= ({"logits", "restored"} if info.restores else {"logits"})
        and _matches_shape(output_shapes["logits"][:2], (1, len(info.classes)))
    ):
        raise FileError(path, "its graph does not match its metadata; export it again")
    return info


def _matches_shape(shape: Sequence[int | str | None], expected: Sequence[int]) -> bool:
    """A symbolic dimension matches any size."""
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(size == other or not isinstance(size, int) for size, other in pairs)


class OnnxRuntime:
    """The `Runtime` for ONNX files."""

    def __init__(self, path: Path, threads: int | None = None, device: str = "cpu") -> None:
        provider = find_provider(device)
        if not provider or not provider.is_installed():
            remedy = f" It comes with the package {provider.package}." if provider else ""
            torch_remedy = " torch with CUDA and the [train] extra also work." if device.startswith("cuda") else ""
            raise UsageError(f"This ONNX Runtime has no provider for --device {device}.{remedy}{torch_remedy}")
        self.name = "ONNX Runtime" if provider == CPU_PROVIDER else f"ONNX Runtime ({device})"
        self.concurrency = threads or get_core_count()
        self.path, self._session_lock = path, threading.Lock()
        self._sessions = {1: (session := open_session(path, 1))}
        self.info = _read_model_info(session, path)
        self._has_restore_input = any(each.name == "restore" for each in session.get_overridable_initializers())
        self._mask_output_names = [each.name for each in session.get_outputs() if each.name in ("logits", "presence")]
        self._run_lock: AbstractContextManager = nullcontext()
        if provider != CPU_PROVIDER:
            session = _open_device_session(path, provider, self.info.input_size)
            self._sessions = {1: session, self.concurrency: session}
            self._run_lock = threading.Lock()  # DirectML forbids concurrent runs

    def run(self, image: Pixels, *, restore: bool, alone: bool) -> RuntimeOutputs:
        """See `Runtime.run`."""
        batch = np.multiply(cv2.split(image), np.float32(1 / 255))[None]
        restore = restore and self.info.restores
        names = [*self._mask_output_names, "restored"] if restore else self._mask_output_names
        inputs = {"image": batch} | ({"restore": np.array(False)} if self._has_restore_input and not restore else {})
        session = self._get_session(self.concurrency if alone else 1)
        with self._run_lock:
            outputs = dict(zip(names, session.run(names, inputs), strict=True))
        if (residual := outputs.get("restored")) is not None:
            residual -= batch
            residual *= 255
            residual = np.asarray(cv2.merge(list(residual[0])), np.float32)
        presence = outputs["presence"][0] if "presence" in outputs else None
        return RuntimeOutputs(outputs["logits"][0], residual, presence)

    def _get_session(self, threads: int) -> onnxruntime.InferenceSession:
        with self._session_lock:
            if threads not in self._sessions:
                self._sessions[threads] = open_session(self.path, threads)
            return self._sessions[threads]
