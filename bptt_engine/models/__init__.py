"""The networks, and the tasks that connect each to the streams: `series` for numeric targets, `events` for the rest."""
