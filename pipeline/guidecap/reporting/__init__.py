"""HTML pages: the report, and the templates, charts and thumbnails that comparisons share."""
