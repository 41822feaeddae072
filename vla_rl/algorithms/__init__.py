"""Advantages and losses as plain functions, and one module per algorithm."""
