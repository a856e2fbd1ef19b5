"""Write the guide vectors that the selected decoder requires.

DVC has no conditional dependencies, so this stage emulates one: its outputs are byte-identical after an
upstream change that does not affect the decoder, and `train` then does not rerun.
"""

from guidecap.base import paths
from guidecap.semantic.guides import GUIDE_CLASSES


def main(guide_name: str) -> None:
    guide, guide_vectors = GUIDE_CLASSES[guide_name].build_from_outputs()
    guide_vectors.save(paths.GUIDE_VECTORS)
    guide.save(paths.GUIDE)
