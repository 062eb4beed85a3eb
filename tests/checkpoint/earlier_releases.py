"""Makes a run look as if an earlier release had written it."""

import hashlib
import json

from samestep.checkpoint import files, folder


def as_released(out, *others):
    """Its newest checkpoint loses the keys that 0.2.0 didn't write, and `others`."""
    newest, later = (
        folder.listed(out)[-1],
        {"schedulers", "phases", "prelude", "takes_manual_seed", *others},
    )
    state, manifest = (json.loads((newest / k).read_text()) for k in (files.STATE, files.MANIFEST))
    data = json.dumps({key: each for key, each in state.items() if key not in later}).encode()
    manifest["files"][files.STATE] |= files.described(data)
    del manifest["sha256"]
    total = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (newest / files.STATE).write_bytes(data)
    (newest / files.MANIFEST).write_text(json.dumps(manifest | {"sha256": total}))
