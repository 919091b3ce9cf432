"""Datasets: loading, dynamic mixing, cue sampling and batching."""
