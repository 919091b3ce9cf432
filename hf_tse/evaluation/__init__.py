"""Evaluation of extraction pipelines."""
