"""The model hub, and one adapter per pretrained model family."""
