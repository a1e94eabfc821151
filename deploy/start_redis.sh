#!/bin/sh
# Usage: start_redis.sh FOLDER ARGUMENTS_OF_REDIS_SERVER...
#
# After a crash, Redis cuts a half-written command off its journal, but appends to that command's open transaction. A
# later start would apply half a commit. So a torn journal is first loaded by a server that nobody can write to. The
# real one then finds the open transaction at the end, and drops it.
set -eu
cd "$1"
shift

rm -f temp-rewriteaof-*.aof
manifest=appendonlydir/appendonly.aof.manifest
if [ -e $manifest ] && ! redis-check-aof $manifest >/dev/null; then
    redis-server --appendonly yes --auto-aof-rewrite-percentage 0 --save "" --port 0 --unixsocket mending.sock &
    mending=$!
    until [ "$(redis-cli -s mending.sock ping 2>/dev/null)" = PONG ]; do
        kill -0 $mending # It ends on damage that no crash does, and says how to mend it.
        sleep 0.1
    done
    kill $mending
    wait $mending
fi
exec redis-server "$@" --dir .
