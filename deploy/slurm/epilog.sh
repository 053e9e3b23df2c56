#!/bin/sh
# Slurm's Epilog: stops the job's warm-up, and clears its data if the site says so.
# Any exit code but 0 drains the node, so even the settings are read in a subshell, and whatever
# goes wrong is sent to syslog.
PATH=/usr/sbin:/usr/bin:/sbin:/bin
export PATH
trouble=$(
    exec </dev/null 2>&1
    set -a
    # shellcheck source=deploy/slurm/ssdcache.conf
    . "$(dirname "$0")/ssdcache.conf"
    timeout -s KILL $((${SSDCACHE_SITE_WAIT:-6} + 5)) "$SSDCACHE_PYTHON" -I -m ssdcache._slurm epilog ||
        echo "SSDCACHE_PYTHON=$SSDCACHE_PYTHON ended with code $?. Run: ssdcache site check"
)
[ -z "$trouble" ] ||
    timeout -s KILL 1 logger -t ssdcache -p daemon.err -- "epilog of job $SLURM_JOB_ID: $trouble"
exit 0
