"""Self-contained HTML pages: the report of any artifact, and the demo's."""
