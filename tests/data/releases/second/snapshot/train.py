import os
import pathlib
import sys

import local_settings
import net

rows = pathlib.Path("data/rows.txt").read_text().split()
result = len(rows) * local_settings.SCALE * float(sys.argv[2]) + int(os.environ["OFFSET"])
pathlib.Path("model.txt").write_text(f"{result} {net.VERSION}")
# An edit that was not committed.
