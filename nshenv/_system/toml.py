"""The TOML parser, which Python has from 3.11 on."""

import sys

if sys.version_info >= (3, 11):
    from tomllib import loads as loads
else:
    from tomli import loads as loads
