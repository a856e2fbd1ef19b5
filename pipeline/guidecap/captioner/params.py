"""The `export` section of params.yaml."""

from guidecap.base.schema import Params


class ExportParams(Params):
    bundle_backbone: bool
