#!/bin/sh
# Slurm's Epilog: stops the job's warm-up, and clears its data if the site says so.
# Any exit code but 0 drains the node, so even the settings are read in a subshell.
PATH=/usr/sbin:/usr/bin:/sbin:/bin
export PATH
(
    set -a
    # shellcheck source=deploy/slurm/ssdcache.conf
    . "$(dirname "$0")/ssdcache.conf"
    timeout -s KILL $((SSDCACHE_SITE_WAIT + 5)) "$SSDCACHE_PYTHON" -I -m ssdcache._slurm epilog
) </dev/null
exit 0
