"""The packaged settings. `uci:concrete` is `get_config("concrete")` in `uci.py`."""
