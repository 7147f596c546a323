"""The recipe and the networks that a job starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from endolens.core.errors import UsageError, make_unknown_name_error
from endolens.modelfile.architectures import BUNDLED_MODELS, get_architecture, list_architectures
from endolens.modelfile.info import ModelInfo
from endolens.modelfile.locate import locate_model
from endolens.models.network import Network
from endolens.models.pretrained import load_pretrained_encoder
from endolens.models.registry import build
from endolens.models.storage import load_network
from endolens.training.config.job import TrainingJob
from endolens.training.config.loading import Config, build_recipe, read_config
from endolens.training.config.recipe import Recipe
from endolens.training.losses.objective import Teacher

PARENT_OPTIONS = ("init", "init_encoder", "teacher")
"""The options of a job that name a trained model."""


class ParentModel(NamedTuple):
    network: Network
    info: ModelInfo


class TrainingSetup(NamedTuple):
    architecture: str
    recipe: Recipe
    network: Network
    teacher: Teacher | None
    parents: dict[str, ModelInfo]
    """The metadata of the model for each of `PARENT_OPTIONS` that is given."""


def create_training_setup(job: TrainingJob, identity: dict[str, Any] | None = None) -> TrainingSetup:
    """Build the recipe and the networks. A pretrained encoder is left to `load_encoder_weights`.

    Args:
        identity: The checkpoint's, if the run resumes. Its recipe replaces the presets, which a release can change.
    """
    parents = {option: _load_parent(model, job) for option in PARENT_OPTIONS if (model := getattr(job, option))}
    init, init_encoder, teacher = map(parents.get, PARENT_OPTIONS)
    architecture = _select_architecture(job, init)
    is_resumed = identity and identity["architecture"] == architecture
    presets = [identity["recipe"]] if identity and is_resumed else _read_presets(job, architecture, parents)
    recipe = build_recipe([*presets, *job.overrides])
    torch.manual_seed(recipe.seed)
    network = build(architecture, recipe.network, job.class_count)
    if network.presence is not None:
        raise UsageError("network.presence_width must be 0: `endolens train` does not train a presence head.")
    if recipe.loss.cache_teacher and not teacher:
        raise UsageError("loss.cache_teacher needs a --teacher.")
    network.check_input_size(recipe.data.size, *recipe.data.input_sizes)
    if init and not identity:  # a checkpoint has its own weights, and a release can reshape the bundled ones
        with _explain_mismatch(f"--init {job.init}", "Leave those as they were, or give it as --teacher instead."):
            network.load_initial_weights(init.network, _match_classes(job, init.info))
    if init_encoder and not identity:
        if not network.encoder.state_dict():
            raise UsageError(f"--init-encoder needs a network with an `encoder`, and {architecture} has none.")
        with _explain_mismatch(f"--init-encoder {job.init_encoder}", "The encoders' names and input sizes must match."):
            network.encoder.load_state_dict(init_encoder.network.encoder.state_dict())
    return TrainingSetup(
        architecture,
        recipe.model_copy(update={"network": network.options.model_dump(mode="json")}),
        network,
        _create_teacher(job, teacher, recipe.loss.teacher_size) if teacher else None,
        {option: parent.info for option, parent in parents.items()},
    )


def load_encoder_weights(job: TrainingJob, network: Network) -> None:
    """Load the pretrained encoder, from `job.encoder_weights` or the model hub, unless `job` starts another way."""
    if not (job.init or job.init_encoder or job.from_scratch):
        load_pretrained_encoder(network, str(job.encoder_weights) if job.encoder_weights else None)


def _match_classes(job: TrainingJob, parent: ModelInfo) -> list[int | None]:
    """Return, for each class of `job`, the index of the class of `parent` with the same name in any case, or None."""
    if job.class_count == len(parent.classes) == 1:
        return [0]
    indices = {name.casefold(): index for index, name in enumerate(parent.class_names)}
    return [indices.get(name.casefold()) for name in job.class_names or [job.target or ""]]


def _create_teacher(job: TrainingJob, parent: ParentModel, input_size: int) -> Teacher:
    class_indices = [index for index in _match_classes(job, parent.info) if index is not None]
    if len(class_indices) < job.class_count:
        raise UsageError(
            f"--teacher {job.teacher} has the classes {list(parent.info.class_names)}. Give --classes with some or all "
            f"of those names, got {job.class_names}."
        )
    if input_size:
        parent.network.set_input_size(input_size)
    return Teacher(parent.network, input_size or parent.info.input_size, class_indices)


@contextmanager
def _explain_mismatch(option: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"The weights of {option} do not fit this encoder and [network] options. {remedy}") from error


def _select_architecture(job: TrainingJob, init: ParentModel | None) -> str:
    name = job.model or (init.info.architecture if init else "lite")
    if name not in list_architectures():
        if name in BUNDLED_MODELS:
            raise UsageError(f"{name!r} is a trained model, not an architecture. Use --init {name}.")
        error = make_unknown_name_error("model", name, list_architectures())
        raise UsageError(f"{error} To start from a run or a model file, use --init.")
    if init and init.info.architecture != name:
        raise UsageError(
            f"--init {job.init} is a {init.info.architecture} network, not {name}. Leave out --model, "
            "or give it as --teacher instead."
        )
    return name


def _load_parent(model: str | Path, job: TrainingJob) -> ParentModel:
    path = locate_model(model, for_torch=True)
    if path.resolve().parent == job.output.resolve():
        raise UsageError(f"{path} is in the directory that this run would write to. Choose another with -o.")
    return ParentModel(*load_network(path))


def _read_presets(job: TrainingJob, architecture: str, parents: dict[str, ParentModel]) -> list[Config]:
    """Return the architecture's preset, then the settings that the parent models determine."""
    conditions = {"init": job.init, "scratch_with_teacher": job.from_scratch and job.teacher}
    presets = [
        read_config(get_architecture(architecture).preset, [name for name, value in conditions.items() if value])
    ]
    if init := parents.get("init"):
        data = {"size": init.info.input_size, "crop": init.info.crop}
        presets.append({"network": init.network.options.model_dump(mode="json"), "data": data})
        if init.network.presence is not None:  # it is fitted to features that training changes
            presets.append({"network": {"presence_width": 0}})
    if source := parents.get("init_encoder"):
        presets.append({"network": source.network.options.model_dump(include={"encoder"})})
    return presets
