"""Greenroom beside its peers, all talking to one scripted server. Run `python -m benchmarks`."""
