"""Which sample goes where and when. No I/O."""
