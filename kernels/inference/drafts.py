"""Files that several jobs create at once, and the drafts that killed jobs leave.

Only renaming is relied on. Hard links and locks are missing from some file systems, and a lock
can outlive its job.
"""

import contextlib
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

SUFFIX = ".partial"  # Zarr's own drafts end in this too


def create_once(path: Path, content: bytes) -> None:
    """Give `path` this content unless it has one. Of jobs that try together, one succeeds.

    The file is never seen half written, and its content never changes.
    """
    if not path.exists():
        try:
            _claim_and_publish(path, content)
        except OSError:
            if not path.exists():  # otherwise another job finished, and removed our draft
                raise
    remove(path.parent.glob(f"{path.stem}.*{SUFFIX}"))


def _claim_and_publish(path: Path, content: bytes) -> None:
    """Renaming a file replaces another, but renaming a folder onto one with files in it fails.

    So the first job to rename a folder to the claim decides the content. Every job publishes that
    content, and none waits for a winner that may have been killed.
    """
    claim = path.with_suffix(f".claim{SUFFIX}")
    draft = draft_of(path)
    draft.mkdir(parents=True)
    (draft / "content").write_bytes(content)
    try:
        draft.rename(claim)
    except OSError:
        if not claim.exists():
            raise
    decided = (claim / "content").read_bytes()
    # A claim is removed only once the file exists. So if it does not, this was the first claim.
    if not path.exists():
        draft = draft_of(path)
        draft.write_bytes(decided)
        draft.replace(path)


def draft_of(path: Path) -> Path:
    """A name beside it that no other job has."""
    return path.with_suffix(f".{secrets.token_hex(16)}{SUFFIX}")


def remove(drafts: Iterable[Path]) -> None:
    """As far as that is allowed: a store that is read-only still serves its tiles."""
    with contextlib.suppress(OSError):  # listing a folder that another job has just removed
        for draft in drafts:
            if draft.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):
                    draft.unlink()
