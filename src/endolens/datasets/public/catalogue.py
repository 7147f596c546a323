"""Each public source's URL, terms and citation, and the sets that are made from them."""

import tomllib
from pathlib import Path

from endolens.core.validation import FrozenModel

_DIRECTORY = Path(__file__).parent


class PublicSource(FrozenModel):
    """A download. `directory_pattern` is a regular expression for its directory's name, in lower case."""

    title: str
    url: str
    terms: str
    citation: str
    directory_pattern: str


class PublicSet(FrozenModel):
    """A dataset of the standard split. `name` is its directory, such as "test/etis"."""

    name: str
    sources: tuple[str, ...]
    mask_suffix: str = ""
    negative_sequences: tuple[int, ...] = ()
    """A polyp-free set has no masks, and includes all frames of these PolypGen sequences."""

    def read_frame_names(self) -> list[str]:
        """Return the published names of the set's frames, without suffixes."""
        return (_DIRECTORY / "names" / f"{self.name.replace('/', '-')}.txt").read_text(encoding="ascii").split()

    def uses_source(self, source: str) -> bool:
        """Whether the set can contain frames of `source`, a key of `PUBLIC_SOURCES`."""
        return source in self.sources or (source == "polypgen" and bool(self.negative_sequences))


_CATALOGUE = tomllib.loads((_DIRECTORY / "catalogue.toml").read_text(encoding="utf-8"))
PUBLIC_SOURCES = {key: PublicSource(**record) for key, record in _CATALOGUE["sources"].items()}
PUBLIC_SETS = {name: PublicSet(name=name, **record) for name, record in _CATALOGUE["sets"].items()}
