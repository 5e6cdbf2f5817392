"""The files and the display of `greenroom job`."""
