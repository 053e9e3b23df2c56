"""The check that each pass makes of what its run would serve without asking the source.

An outdated copy loses its row. To have all files checked again, the run's `since` moves. Hits leave
no record, so the files are found in the names of packs: whatever reads from a pack must pin it.

A question's answer is a row without bytes. It counts for any rank whose pass began before it was
asked, so claims make ranks share the work. A job of one rank skips those rows while answers come
promptly. A check gains nothing beside a loader's forks, which hold the GIL, so it comes first.
"""
