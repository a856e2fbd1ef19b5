"""Maximum-likelihood and self-critical training, with checkpoints and monitoring."""
