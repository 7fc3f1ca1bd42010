"""Success Visitation Matching (arXiv 2606.23640)."""
