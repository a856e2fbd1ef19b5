"""Writers of standard model formats, one module per format, and the validation of what they write."""
