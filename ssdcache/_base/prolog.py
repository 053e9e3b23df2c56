"""The note by which a Slurm job counts its prolog's freshness check as its own."""

import json
import os

PrologCheck = tuple[int, tuple[bytes, ...]]


def note_path(directory: str, job: str) -> str:
    return os.path.join(directory, f"prolog-{job}.json")


def _attempt() -> tuple[str, str]:
    """Return the job's id and how often it has been requeued, which keeps the id."""
    return os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_RESTART_COUNT") or "0"


def leave_note(directory: str, since: int, folders: list[bytes]) -> None:
    """Record that this job's warm-up checks files under `folders` from `since` on."""
    job, restart = _attempt()
    path = note_path(directory, job)
    with open(f"{path}.new", "w") as file:
        # Latin-1 keeps every byte, whatever the job's locale is.
        names = [folder.decode("latin-1") for folder in folders]
        json.dump({"restart": restart, "since": since, "folders": names}, file)
    os.rename(f"{path}.new", path)


def prolog_check(directory: str) -> PrologCheck | None:
    """Return when this job's warm-up began, as `time.time_ns()`, and the real folders it warms.

    Each folder ends in "/". The warm-up may be unfinished, so this says nothing of any one file.
    Outside that job, or after it has been requeued, the result is None.
    """
    job, restart = _attempt()
    if not job.isdecimal():
        return None
    try:
        # In a shared directory, anyone could have put anything under this name.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(note_path(directory, job), flags), "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            note = json.load(file)
        folders = tuple(folder.encode("latin-1") for folder in note["folders"])
        return (int(note["since"]), folders) if note["restart"] == restart else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None
