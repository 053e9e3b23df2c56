#!/bin/sh
# Do not install this. It stays for a slurm.conf that still names it as the TaskProlog, since Slurm
# kills every task whose TaskProlog is missing; see "Upgrading" in docs/slurm.md.
# It exports the folder and the cap that jobs find by themselves.
[ -n "${SSDCACHE_DIR:-}" ] || (
    PATH=/usr/bin:/bin
    own_cap=${SSDCACHE_MAX_SIZE:-}
    # shellcheck source=deploy/slurm/ssdcache.conf
    . "$(dirname "$0")/ssdcache.conf"
    folder=$SSDCACHE_SITE_DIR/$(id -u)
    [ -d "$folder" ] || exit
    printf 'export SSDCACHE_DIR=%s\n' "$folder"
    if [ -z "$own_cap" ] && [ -n "$SSDCACHE_MAX_SIZE" ]; then
        printf 'export SSDCACHE_MAX_SIZE=%s\n' "$SSDCACHE_MAX_SIZE"
    fi
)
exit 0
