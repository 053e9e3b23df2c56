#!/bin/sh
# Slurm's Prolog: warms the cache of a job with --comment=ssdcache:/path.
# Any exit code but 0 drains the node, so even the settings are read in a subshell.
PATH=/usr/sbin:/usr/bin:/sbin:/bin
export PATH
(
    set -a
    # shellcheck source=deploy/slurm/ssdcache.conf
    . "$(dirname "$0")/ssdcache.conf"
    timeout -s KILL $((SSDCACHE_SITE_WAIT + 5)) "$SSDCACHE_PYTHON" -I -m ssdcache._slurm prolog
) </dev/null
exit 0
