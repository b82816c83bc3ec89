"""Finds out whether some ranks are all making a call that one of them could also make alone, such as writing a file.

Each rank posts where it is, and then whether it has seen all the others there. A rank is known not to be coming once
it has ended, or is waiting for this one in a collective.
"""

import collections
import os
import sys
import time
import zlib
from collections.abc import Sequence
from types import FrameType

from nkern.comm.endpoint import pause
from nkern.comm.matching.messages import Mail, Report
from nkern.comm.service import engine, service

# The seconds between questions to the ranks that are absent, and the most that is waited for those that are busy.
_ASKING_PERIOD = 0.1
_MOST_SECONDS = 30.0
# A rank that has other threads, such as a progress bar's, is never surely stuck. It is given up after waiting so long.
_BLOCKED_SECONDS = 3.0
_YES, _NO = "yes", "no"

# The places at which the first of the ranks has been alone. It waits there no more, since each wait takes a while.
_alone_at: set[str] = set()


def all_attend(ranks: Sequence[int]) -> bool:
    """Return whether all the ranks are at this place in the program. If so they all return True."""
    if len(ranks) == 1:
        return True
    here = engine()
    others = [rank for rank in ranks if rank != here.rank]
    place = _place()
    if place in _alone_at:
        return False
    here.check_open()
    boxes = {rank: _key(ranks, rank) for rank in others}
    _post(ranks, others, place)
    has_seen_all = False
    try:
        has_seen_all = _await_arrivals(boxes, place)
    finally:
        _post(ranks, others, _YES if has_seen_all else _NO)
    # One of them may have just given up.
    return has_seen_all and {_verdict(key) for key in boxes.values()} == {_YES}


def _place() -> str:
    """A function that saves may be called from several lines, so the whole stack counts."""
    lines = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("nkern."):
            lines.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
        frame = frame.f_back
    return f"at {zlib.crc32(repr(lines).encode())}"


def _key(ranks: Sequence[int], author: int) -> str:
    return f"the attendance of rank {author} among {tuple(ranks)}"


def _post(ranks: Sequence[int], readers: Sequence[int], text: str) -> None:
    here = engine()
    with here.lock:
        here.messenger.send(readers, Mail(_key(ranks, here.rank), 0, text))


def _texts(key: str) -> collections.deque[Mail]:
    """Return a rank's posts, less those of the calls that it has given up."""
    here = engine()
    with here.lock:
        posts = here.mail.get(key, collections.deque())
        while len(posts) > 1 and posts[1].text == _NO:
            posts.popleft()
            posts.popleft()
    return posts


def _await_arrivals(boxes: dict[int, str], place: str) -> bool:
    own = engine().rank
    start = asked_at = time.monotonic()
    gone: list[int] = []
    ran_at = dict.fromkeys(boxes, start)
    while True:
        engine().poll()
        places = {rank: posts[0].text for rank, key in boxes.items() if (posts := _texts(key))}
        absent = [rank for rank in boxes if rank not in places]
        are_all_here = not absent and set(places.values()) == {place}
        if are_all_here:
            return True
        # Of ranks that wait at different places, the lowest goes on.
        if set(places.values()) - {place} and own < min(places):
            return False
        if set(gone) & set(absent):
            if own < min(boxes):
                _alone_at.add(place)
            return False
        now = time.monotonic()
        if now - start > _MOST_SECONDS:
            return False
        if now - asked_at > _ASKING_PERIOD:
            reports = service().watchdog.ask(absent)
            answers = {rank: report for rank, report in reports.items() if report}
            ran_at |= {rank: now for rank in boxes if rank not in answers or not answers[rank]["is_blocked"]}
            gone = [rank for rank, report in answers.items() if _cannot_come(report, now - start)]
            gone += [rank for rank in answers if now - ran_at[rank] > _BLOCKED_SECONDS]
            asked_at = time.monotonic()
        pause(now - start)


def _cannot_come(report: Report, waited: float) -> bool:
    """What a rank found out before this wait began may be about a collective that has since been made."""
    stuck = report["stuck"]
    is_awaiting = stuck is not None and engine().rank in stuck["missing"] and stuck["age"] < waited
    return report["has_ended"] or is_awaiting


def _verdict(key: str) -> str | None:
    """Take a rank's two posts. It makes the second as soon as it has seen the others' first."""
    here = engine()
    posts = here.mail[key]
    start = time.monotonic()
    while len(posts) < 2:
        waited = time.monotonic() - start
        if waited > 2 * _MOST_SECONDS:
            return _NO
        here.poll()
        pause(waited)
    with here.lock:
        posts.popleft()
        return posts.popleft().text
