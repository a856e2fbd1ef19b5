"""The built-in models. Each module defines `Model`, and its file name is the `model` parameter."""
