"""Rewrites of a traced function: its gradient, recomputation and micro-batches."""
