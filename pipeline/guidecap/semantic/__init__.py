"""The CCA space, retrieval in it, and one class per kind of guide."""
