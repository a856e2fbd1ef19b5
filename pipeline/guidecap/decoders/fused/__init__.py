"""Recurrences with explicit backward passes, and their verification against autograd."""
