"""Assembling and driving a run."""
