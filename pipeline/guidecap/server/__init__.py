"""The HTTP servers: the captioning API and the review page."""
