"""`guidecap review`: the page, its API, and the background process that drafts and ranks."""
