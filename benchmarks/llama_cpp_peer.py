"""Caption images in one llama.cpp process. The arguments are those of `main`."""

import os
import subprocess
import sys

MAX_TOKEN_COUNT = 40


def main(executable: str, model_path: str, projector_path: str, prompt: str, *image_paths: str) -> None:
    """Use the chat mode of `llama-mtmd-cli`: its `--image` option would put all images into one prompt."""
    chat_input = "".join(f"/image {path}\n{prompt}\n/clear\n" for path in image_paths) + "/exit\n"
    command = [executable, "--model", model_path, "--mmproj", projector_path, "--temp", "0"]
    command += ["--predict", str(MAX_TOKEN_COUNT), "--threads", str(os.process_cpu_count()), "--no-warmup"]
    subprocess.run(command, input=chat_input, text=True, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
