"""Models. `base` says what a chat model is, `step` makes its call durable, and each `openai_*` file is one model.

Those write and read a format (`chat`, `responses`), which `transport` carries within `limits`.
"""
