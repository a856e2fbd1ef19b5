"""The `dataset` parameters that error messages name, which a command replaces with its options."""

from guidecap.base.errors import Parameter

DATASET_PATH = Parameter("dataset.path")
DATASET_CAPTIONS = Parameter("dataset.captions")
DATASET_ENCODING = Parameter("dataset.encoding")
CAPTION_COLUMN = Parameter("dataset.caption_column")
IMAGE_COLUMN = Parameter("dataset.image_column")
SPLIT_COLUMN = Parameter("dataset.split_column")
GROUP_COLUMN = Parameter("dataset.group_column")
CONTEXT_COLUMNS = Parameter("dataset.context_columns")

# A boolean includes its value, because the equivalent command-line flag takes none.
SIDECARS_ONLY_TRUE = Parameter("dataset.sidecars_only=true")
SKIP_BAD_IMAGES_TRUE = Parameter("dataset.skip_bad_images=true")
