"""Files that run without guidecap. An export contains copies of the `caption_*` files."""
