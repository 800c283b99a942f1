"""Who may read a new file: nobody who could not read what it replaces, or what it is made from."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Sequence

from tensorkeep.files import system

ANYONE = 0o666  # before the umask
_OWNER, _OTHERS = 0o700, 0o007


def mode_for_copy(originals: Iterable[str], folder: str) -> int:
    """The widest mode for a new file in `folder` that holds what `originals` do.

    A folder among them counts by who may enter it.
    """
    mode, above = ANYONE, os.stat(folder)
    has_own_group = above.st_mode & stat.S_ISGID or not hasattr(os, "getegid")
    group = above.st_gid if has_own_group else os.getegid()
    for path in originals:
        found = os.stat(path)
        reads = found.st_mode << 2 if stat.S_ISDIR(found.st_mode) else found.st_mode
        if system.read_acl(path):  # which may shut out anyone
            return ANYONE & _OWNER
        if not reads & stat.S_IROTH:
            mode &= ~_OTHERS
            # An ACL that the new file inherits would give the group's rights to others too.
            if found.st_gid != group or system.read_acl(folder, default=True):
                mode &= _OWNER
        if not reads & stat.S_IRGRP:
            mode &= _OWNER
    return mode


def first_mode(replaced: Sequence[str], widest: int = ANYONE) -> int:
    """To create the file with. It is near the last, in case it cannot be changed later."""
    if not replaced:
        return widest
    try:
        return mode_for_copy(replaced, os.path.dirname(replaced[0]) or ".") & 0o644 & widest
    except FileNotFoundError:  # another writer has moved it aside
        return ANYONE & _OWNER


def inherit(fd: int, path: str, replaced: Sequence[str], widest: int) -> None:
    """Give a new file the owner, mode and ACL of those that it replaces, as far as they agree."""
    first, *others = found = [os.stat(each) for each in replaced]
    acl, *other_acls = map(system.read_acl, replaced)
    mode = stat.S_IMODE(first.st_mode) & ~(ANYONE & ~widest)
    for each in others:
        mode &= each.st_mode
    for owner in (first.st_uid, -1):  # only root may give a file away; others keep the group
        try:
            system.change_owner(fd, owner, first.st_gid)
            break
        except OSError:
            continue
    group = os.fstat(fd).st_gid
    if any(each != acl for each in other_acls):
        acl, mode = None, mode & _OWNER
    elif any(each.st_gid != group for each in found):
        # The members of another group get only what everyone had.
        everyone = 0 if acl else mode & mode >> 3 & _OTHERS
        acl, mode = None, mode & _OWNER | everyone << 3 | everyone
    try:
        system.change_acl(fd, acl)
        system.change_mode(path, mode)
    except OSError as error:
        if error.errno not in system.REFUSALS:  # as on a file system without modes
            raise
