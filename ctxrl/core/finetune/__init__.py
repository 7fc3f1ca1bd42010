"""The loop that every learner and reward runs in, and what it asks of them."""
