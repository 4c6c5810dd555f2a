collect_ignore = ["make.py"]
"""It imports the release, whose modules have other names."""
