"""A package beside a program."""
