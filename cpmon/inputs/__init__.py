"""Turns rows into events, for every interface."""
