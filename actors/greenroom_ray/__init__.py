"""Runs Greenroom's coordinator and workers as Ray actors."""
