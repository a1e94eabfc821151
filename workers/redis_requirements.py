"""What the store needs of any Redis. The embedded one is set up so, and an outside one is checked."""

OLDEST_MAJOR_VERSION = 7  # The store's scripts need `allow-oom`.
DURABLE = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
ACL_RULES = "~bptt:* &bptt:* +@all -@dangerous +info +config|get"
