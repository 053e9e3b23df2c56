#!/bin/sh
# Slurm's TaskProlog: points each task at the cache that the prolog warmed, unless the job has
# chosen its own. It runs as the user, and Slurm acts on the lines that it prints.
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
