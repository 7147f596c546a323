import pytest
import torch

from endolens.core.errors import UsageError
from endolens.training.data.augmentation import AUGMENTATIONS, augment_batch

each_recipe = pytest.mark.parametrize("recipe", AUGMENTATIONS)


def augment_seeded(recipe, image, planes, size=48, seed=0):
    return augment_batch(recipe, image, planes, size, torch.Generator().manual_seed(seed))


def create_noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(1))


@each_recipe
@pytest.mark.parametrize("batch_size", [1, 12])
def test_output_is_deterministic_and_in_range_and_inputs_are_unchanged(recipe, batch_size):
    stack = create_noise(batch_size, 5, 50, 70)
    image, planes = augment_seeded(recipe, stack[:, :3], stack[:, 3:])
    assert (image.shape, planes.shape) == ((batch_size, 3, 48, 48), (batch_size, 2, 48, 48))
    assert 0 <= image.min() <= image.max() <= 1
    assert torch.equal(image, augment_seeded(recipe, stack[:, :3], stack[:, 3:])[0])
    assert torch.equal(stack, create_noise(batch_size, 5, 50, 70))


def test_none_only_converts():
    pixels = (create_noise(2, 4, 48, 48) * 255).byte()
    assert torch.equal(torch.cat(augment_seeded("none", pixels[:, :3], pixels[:, 3:]), 1), pixels / 255)


@each_recipe
def test_masks_get_the_geometry_of_the_image(recipe):
    mask = torch.zeros(32, 1, 64, 64)
    mask[..., 10:50, 5:30] = 1  # reaches under the scope-guide box
    image, planes = augment_seeded(recipe, mask * torch.tensor([0.8, 0.4, 0.3])[:, None, None], mask)
    red, warped = image[:, :1], planes
    assert red[warped > 0.99].min() > 0.25
    assert red[warped == 0].max() < 0.25
    assert (recipe == "none") == torch.equal(warped[0].expand_as(warped), warped)


@each_recipe
def test_both_images_of_a_pair_get_the_same_transform(recipe):
    clean, planes = create_noise(16, 3, 48, 48), create_noise(16, 1, 48, 48)
    same, _ = augment_seeded(recipe, torch.cat([clean, clean], 1), planes)
    assert torch.allclose(same[:, :3], same[:, 3:], atol=1e-5)
    pair, _ = augment_seeded(recipe, torch.cat([clean, clean / 2], 1), planes)
    assert torch.allclose(pair[:, :3], augment_seeded(recipe, clean, planes)[0], atol=1e-5)
    assert pair[:, 3:].mean() < 0.7 * pair[:, :3].mean()


def test_labels_get_no_change_of_colour():
    _, planes = augment_seeded("field", create_noise(16, 3, 48, 48), torch.full((16, 1, 48, 48), 0.5))
    assert planes.amax((1, 2, 3)).tolist() == pytest.approx([0.5] * 16, abs=1e-3)


@each_recipe
def test_augmentation_never_synchronises_with_the_device(recipe):
    stack = torch.empty(8, 7, 64, 64, device="meta")
    assert augment_seeded(recipe, stack[:, :6], stack[:, 6:])[0].is_meta


def test_an_unknown_recipe_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'paper'"):
        augment_seeded("papers", create_noise(1, 3, 8, 8), create_noise(1, 1, 8, 8))
