"""The cache folder on the SSD. Knows no source.

A row's key is the 128-bit hash, in canonical byte order, of the following. Numbers are decimal.

Files and their pieces:

- A mounted file: its absolute path. A URL: the endpoint, a NUL, and the URL.
- A range of a file: the file's key, a space, `OFFSET+LENGTH`, a space and the version.
- A member of an archive: as the range of its data. A deflated one goes by where its header starts.
- Part N of a standalone file: the file's key, then its pack id, version and N, each after a space.
  Part N of any other file has its row's checksum field in place of the pack id.
- A smaller block: its part's key, a space and `OFFSET+SIZE`. The offset is in the file, and a
  multiple of the size: 4, 32 or 256 KiB.
- The marker of a part that has smaller blocks (*): the same, with the part's offset and the size 0.
- The checksums of the 16 KiB slices of a part or packed file, 8 bytes each: `SLICES`, then that
  entry's length and checksum, each after a space.

On a mount, `2` follows the file's key in the keys of ranges, of members and of the blocks and parts
of a file that is not standalone. Rows without it may hold a read that a fork spoiled, and are not
used. Zip members that are deflated or of at most 8 MiB have no `2`, since their CRC was checked. If
a part of a standalone file has a marker without the `2`, that part is fetched again.

What is known about files and folders:

- A listing; a resolved folder: `LISTING` or `FOLDER`, then the key of its path with a final `/`.
  A resolved folder's bytes are its real path.
- An archive's table of members: `TABLE`, the archive's key, and then `completed` for one that was
  completed from a `wds2idx` file, or the path of an index that the user named.
- That a large member of a zip has passed its CRC (*): `CRC`, the member's key, a space, and its
  standalone file's pack id or 0.
- A question for a size (*): `SIZE`, then the file's key.
- A pass's question for a version (*): `VERSION`, then the key of the file, or of the folder's path
  with a final `/`. For a folder, its length is 1 if the file system keeps folders' times. For a
  mounted file, its checksum is the version without the ctime.
- A folder's history (*): `HISTORY`, then its path with a final `/`. Its length is the time since
  which the entries have not changed, and its checksum when a file there was last found rewritten.
- The seed of a job's random draw: `DRAW`, then the job's name. The seed is its time of checking.
- A mounted file's `struct stat`: `STAT`, a space and its path. The row's version is the file's, XOR
  a hash of the device numbers of the job's roots.
- An immutable source's answer to Python: `ENTRIES`, `FOLLOWED` or `UNFOLLOWED`, a space and the
  path. It holds the records of `getdents64`, or the `struct stat` of `stat` or `lstat`, or
  `absent`. The row's version is the edition, XOR that hash.
- The edition of those answers, a number of 8 bytes: `EDITION /`. Emptying its row discards them.

(*) The row holds no bytes.
"""
