"""The entry point of the installed stages in a project created by `init`: `python -P -m guidecap.stage NAME`.

-P keeps the working directory off `sys.path`, so a project file cannot shadow a library.
"""

import runpy

from guidecap.base.errors import exit_on_error
from guidecap.base.paths import BUNDLE
from guidecap.projects.pin import require_pinned_version

if __name__ == "__main__":
    with exit_on_error():
        require_pinned_version()
    runpy.run_path(str(BUNDLE / "stages" / "run.py"), run_name="__main__")
