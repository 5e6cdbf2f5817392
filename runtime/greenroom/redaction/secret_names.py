"""The names of arguments and settings whose text is never stored for people to read."""

import re

SECRET_NAME = re.compile(r"key|secret|token|passw|pwd|auth|credential|header|connection|(^|_)pin$", re.IGNORECASE)
