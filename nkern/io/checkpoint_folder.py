"""The folder of a checkpoint, in which one rename replaces the old save with the new."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator

from nkern.infer.errors import Error
from nkern.io.checkpoint_index import INDEX, OWN_FILE, read_index
from nkern.io.errors import file_error
from nkern.io.files import NEW_FILE, destination, hidden_beside, opened, write_at


@contextlib.contextmanager
def claimed(path: str) -> Iterator[str]:
    """Give the folder to write in, locked against other saves. Before and after, delete what its index does not name.

    A first save goes to a hidden folder, so that `path` exists only if it holds a checkpoint. So does one onto a link.
    """
    target = destination(path)
    if os.path.exists(target) and not os.path.isdir(target):
        raise file_error(errno.ENOTDIR, path, "a checkpoint is a folder, and this is a file")
    folder = target if os.path.isdir(target) and not os.path.islink(target) else hidden_beside(target, "")
    os.makedirs(folder, exist_ok=True)
    with opened(folder, os.O_RDONLY) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "Give each job a path of its own, and save tensors of different placements in one call."
            raise file_error(errno.EBUSY, path, "another save to it is in progress", fix) from None
        except OSError:
            # Some cluster file systems have no locks.
            pass
        try:
            _sweep(folder)
            yield folder
        finally:
            _sweep(folder)
            if folder != target:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


def commit(path: str, folder: str, token: str, index: bytes) -> None:
    """Make an index the checkpoint's, once the files that it names are on the disk."""
    partial = os.path.join(folder, f"{token}.json")
    target = destination(path)
    with opened(partial, NEW_FILE) as descriptor:
        write_at(descriptor, 0, index)
        os.fsync(descriptor)
    _sync(folder)
    os.replace(partial, os.path.join(folder, INDEX))
    _sync(folder)
    if folder != target:
        _sweep(folder)
        # A folder cannot be renamed onto a link.
        if os.path.islink(target):
            os.unlink(target)
        os.rename(folder, target)
        _sync(os.path.dirname(target))


def _sync(folder: str) -> None:
    try:
        with opened(folder, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        # Not every file system can do it, and a parent need not be readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def _sweep(folder: str) -> None:
    """Delete the files of ours that the index does not name. If the index is damaged, all are kept.

    It goes by the index on the disk, so it is safe wherever a save has stopped.
    """
    with contextlib.suppress(Error, OSError):
        listed = os.listdir(folder)
        kept = read_index(folder)["files"] if INDEX in listed else {}
        for name in listed:
            if OWN_FILE.fullmatch(name) and name not in kept:
                os.unlink(os.path.join(folder, name))
