import pytest

from endolens.datasets.folder import open_dataset
from endolens.datasets.public.arrange import arrange_downloads
from endolens.datasets.public.catalogue import PUBLIC_SETS, PUBLIC_SOURCES

KVASIR = ("kvasir-seg/Kvasir-SEG/images/{}.jpg", "kvasir-seg/Kvasir-SEG/masks/{}.jpg")
CLINIC = ("CVC-ClinicDB/Original/{}.tif", "CVC-ClinicDB/Ground Truth/{}.tif")
POLYPGEN = ("PolypGen2021_v3/data_C1/images_C1/{}.jpg", "PolypGen2021_v3/data_C1/masks_C1/{}_mask.jpg")
CECUM = ("labeled-images/lower-gi-tract/anatomical-landmarks/cecum/{}.jpg",)
ORIGINALS = {
    "train/kvasir": KVASIR,
    "test/kvasir": KVASIR,
    "train/clinicdb": CLINIC,
    "test/clinicdb": CLINIC,
    "test/colondb": ("CVC-ColonDB/CVC-ColonDB/{}.tiff", "CVC-ColonDB/CVC-ColonDB/p{}.tiff"),
    "test/etis": ("ETIS-LaribPolypDB/ETIS-LaribPolypDB/{}.tif", "ETIS-LaribPolypDB/Ground Truth/p{}.tif"),
    "train/bkai": ("bkai-igh-neopolyp/train/train/{}.jpeg", "bkai-igh-neopolyp/train_gt/train_gt/{}.jpeg"),
    "train/polypgen": POLYPGEN,
    "test/polypgen": POLYPGEN,
    "train/polyp-free": CECUM,
    "test/polyp-free": CECUM,
    "other/barretts": ("EDD2020/originalImages/{}.jpg", "EDD2020/masks/{}_BE.tif"),
}
PRANET = dict.fromkeys(("train/kvasir", "train/clinicdb"), ("TrainDataset/image/{}.png", "TrainDataset/masks/{}.png"))
for name, directory in zip(
    ("kvasir", "clinicdb", "colondb", "etis", "cvc300"),
    ("Kvasir", "CVC-ClinicDB", "CVC-ColonDB", "ETIS-LaribPolypDB", "CVC-300"),
    strict=True,
):
    PRANET[f"test/{name}"] = (f"TestDataset/{directory}/images/{{}}.png", f"TestDataset/{directory}/masks/{{}}.png")


def create_download(root, layouts, extra=()):
    """Each file holds its own published path."""
    files = [
        template.format(frame)
        for name in layouts
        for frame in PUBLIC_SETS[name].read_frame_names()
        for template in layouts[name]
    ]
    for file in (*files, *extra):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(file)
    return root


@pytest.mark.parametrize("layouts", [ORIGINALS, PRANET], ids=["originals", "pranet"])
def test_downloads_become_the_standard_split(layouts, tmp_path):
    extra = [f"PolypGen2021_v3/sequenceData/negativeOnly/seq{n}_neg/1.jpg" for n in range(1, 24)]
    extra += ["PolypGen2021_v3/data_C1/bbox_image_C1/100H0050.jpg"]
    root = create_download(tmp_path / "etis project", layouts, extra if layouts is ORIGINALS else ())
    result = arrange_downloads([root], tmp_path / "data")
    assert not result.problems
    assert set(result.written) == {*layouts, "test/cvc300"}
    for name, templates in layouts.items():
        samples = open_dataset(tmp_path / "data" / name).samples
        assert len(samples) == len(PUBLIC_SETS[name].read_frame_names()) + len(PUBLIC_SETS[name].negative_sequences)
        for sample in (sample for sample in samples if "/" not in sample.name):
            for path, template in zip((sample.image, sample.annotation.path), templates, strict=False):
                assert path.read_text() == template.format(sample.name)


def test_command_lists_and_arranges_without_overwriting(run_command, tmp_path):
    listing = run_command("datasets").stdout
    assert all(
        text in listing for source in PUBLIC_SOURCES.values() for text in (source.url, source.terms, source.citation)
    )
    root = create_download(tmp_path / "in", {name: PRANET[name] for name in ("test/etis", "test/kvasir")})
    (root / "TestDataset/ETIS-LaribPolypDB/masks/7.png").unlink()
    done = run_command("datasets", root, "-o", tmp_path / "data", expected_status=1)
    assert "kvasir: 100 frames" in done.stdout
    assert "test/etis: the download lacks masks/7" in done.stderr
    assert [path.name for path in (tmp_path / "data/test").iterdir()] == ["kvasir"]
    assert "already exists" in run_command("datasets", root, "-o", tmp_path / "data", expected_status=1).stdout
    run_command("datasets", root, expected_status=2)


def test_split_has_published_sizes_and_disjoint_names():
    names = {name: set(public.read_frame_names()) for name, public in PUBLIC_SETS.items()}
    assert [len(names[name]) for name in PRANET] == [900, 550, 100, 62, 380, 196, 60]
    for name in ("kvasir", "clinicdb", "polypgen", "polyp-free"):
        assert not names[f"train/{name}"] & names[f"test/{name}"]
