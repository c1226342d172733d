"""Masks of images and volumes: their run-length text, their files, and how well two overlap."""
