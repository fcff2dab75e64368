"""Print the folders of NVIDIA's pip packages that have the given name: `lib` or `include`."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.find_spec("nvidia")
for root in (spec and spec.submodule_search_locations) or []:
    for folder in sorted(Path(root).glob(f"*/{sys.argv[1]}")):
        print(folder)
