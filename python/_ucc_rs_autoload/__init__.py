"""What ``import torch`` runs in every process, for ``UCC_RS_REPLACE_GLOO``.

It is outside the package ``ucc_rs``, since importing that registers a backend.
"""

import os
import sys


def load() -> None:
    # Any other value turns it on, and the first group then refuses one that is not valid.
    value = os.environ.get("UCC_RS_REPLACE_GLOO", "")
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from ucc_rs._gloo import install

        install()
    except Exception as error:
        # An exception from here would fail `import torch`.
        print(f"ucc_rs: UCC_RS_REPLACE_GLOO is ignored in this process: {error}", file=sys.stderr)
