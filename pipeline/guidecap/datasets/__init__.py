"""Reading a dataset directory into validated images, captions and splits."""
